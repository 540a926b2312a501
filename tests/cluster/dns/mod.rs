//! DnsBinding and DnsProvider.
