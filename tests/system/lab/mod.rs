//! Network namespaces that stand for machines.
