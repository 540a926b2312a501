//! The reasons of DnsBindings and DnsProviders.
