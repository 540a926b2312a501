//! The names of claims: the Leases that stand for held subnets. They are a stored format.

use ipnet::IpNet;

const PREFIX: &str = "subnet-";

/// `subnet-10-80-17-0-24`, or `subnet-fd00-80-0-11---64`.
pub fn name(subnet: IpNet) -> String {
    format!("{PREFIX}{subnet}").replace(['.', ':', '/'], "-")
}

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
