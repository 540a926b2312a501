//! The reasons of EdgeSyncs and of the Nodes that they select.
