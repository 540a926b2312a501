//! The names of subnet claims. A claim is a `coordination.k8s.io` Lease that reserves one subnet, and is named for it.

use ipnet::IpNet;

const PREFIX: &str = "subnet-";

/// `subnet-10-80-17-0-24`, or `subnet-fd00-80-0-11---64`.
pub fn name(subnet: IpNet) -> String {
    format!("{PREFIX}{subnet}").replace(['.', ':', '/'], "-")
}

/// `None` unless `claim` is exactly what [`name`] gives for some subnet.
pub fn subnet(claim: &str) -> Option<IpNet> {
    let (address, length) = claim.strip_prefix(PREFIX)?.rsplit_once('-')?;
    let parse = |separator| format!("{}/{length}", address.replace('-', separator)).parse::<IpNet>().ok();
    parse(".").or_else(|| parse(":")).filter(|subnet| name(subnet.trunc()) == claim)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subnet_and_its_claim_name_each_other() {
        for (text, claim) in
            [("10.80.17.0/24", "subnet-10-80-17-0-24"), ("fd00:80:0:11::/64", "subnet-fd00-80-0-11---64")]
        {
            assert_eq!(name(text.parse().unwrap()), claim);
            assert_eq!(subnet(claim), text.parse().ok());
        }
    }

    #[test]
    fn other_leases_are_not_claims() {
        for lease in ["moorline-operator", "subnet-", "subnet-10-80-17-1-24", "subnet-fd00-0080---64"] {
            assert_eq!(subnet(lease), None, "{lease}");
        }
    }
}
