//! Decides which settings are in force. It is pure, so every replica comes to the same ones.

use super::{HubUrl, Settings, iface::IfacePattern};
use crate::{
    controller::conditions::ConditionUpdate,
    k8s::{selector::Selector, view},
};

const ALLOW_DISRUPTION: &str = "moorline.dev/allow-disruption";

/// `remembered` is what this replica last had in force, for a MoorlineConfig with no status yet.
pub fn resolve(
    flags: &Settings,
    remembered: &Settings,
    config: Option<&view::MoorlineConfig>,
) -> (Settings, ConditionUpdate) {
    let effective = config.and_then(|config| config.status.effective.as_ref());
    let mut last = effective.map_or_else(|| remembered.clone(), |effective| flags.overlaid(effective));
    if effective.is_some() {
        // `effective` always shows an owner ID, whether or not anyone has chosen it.
        last.dns.owner_id_is_default = flags.dns.owner_id_is_default && last.dns.owner_id == flags.dns.owner_id;
    }
    let wanted = match config.map(|config| &config.spec) {
        None => {
            // The owner ID outlives the MoorlineConfig, and the leader writes it into the next one.
            let mut settings = flags.clone();
            settings.dns.owner_id.clone_from(&last.dns.owner_id);
            settings.dns.owner_id_is_default = last.dns.owner_id_is_default;
            Ok(settings)
        }
        Some(Ok(spec)) => flags.overlaid(spec).checked().map_err(|fault| format!("The spec cannot be used: {fault}.")),
        Some(Err(unreadable)) => Err(unreadable.clone()),
    };
    let mut wanted = match wanted {
        Ok(wanted) => wanted,
        Err(fault) => {
            return (
                last,
                ConditionUpdate::new_false("Invalid", format!("{fault} The last good settings stay in force.")),
            );
        }
    };

    let data_path = |settings: &Settings| (settings.network.backend, settings.network.vni, settings.network.port);
    let consent = config.and_then(|config| config.meta.annotations.get(ALLOW_DISRUPTION));
    let is_allowed = consent.is_some_and(|value| !value.eq_ignore_ascii_case("false"));
    if last.network.agent.enabled
        && wanted.network.agent.enabled
        && data_path(&wanted) != data_path(&last)
        && !is_allowed
    {
        (wanted.network.backend, wanted.network.vni, wanted.network.port) = data_path(&last);
        let message = format!(
            "Changing backend, vni or port cuts pod traffic until every agent has followed. To go ahead, run \
             `kubectl annotate moorlineconfig default {ALLOW_DISRUPTION}=true`."
        );
        return (wanted, ConditionUpdate::new_false("DisruptionNotAllowed", message));
    }
    (wanted, ConditionUpdate::new_true("Applied", "Every setting is in force."))
}

pub fn is_valid_owner_id(owner_id: &str) -> bool {
    owner_id.len() <= 63 && owner_id.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

impl Settings {
    /// Brings names to one spelling, or says which setting cannot be used and how to mend it.
    pub fn checked(mut self) -> Result<Self, String> {
        let zone = &self.dns.zone;
        self.dns.zone = idna::domain_to_ascii_strict(zone.trim().trim_end_matches('.'))
            .map_err(|_| format!("the DNS zone {zone:?} is not a domain name; write it like moorline.internal"))?;
        if !is_valid_owner_id(&self.dns.owner_id) {
            return Err("the DNS owner ID must be at most 63 letters, digits, dots, dashes and underscores".into());
        }
        for url in &mut self.edge.hub_urls {
            *url = url.parse::<HubUrl>()?.to_string();
        }
        if std::time::Duration::from(self.network.lease_duration).is_zero() {
            return Err("the lease duration must be at least 1s".into());
        }
        let agent = &self.network.agent;
        if let Some(folder) = [&agent.cni_conf_dir, &agent.cni_bin_dir].into_iter().find(|dir| !dir.starts_with('/')) {
            return Err(format!("the CNI folder {folder:?} must be an absolute path"));
        }
        for entry in &agent.ifaces {
            entry.parse::<IfacePattern>()?;
        }
        Selector::new(Some(&agent.node_selector))?;
        let is_among = |word: &Option<String>, known: &[&str]| word.as_deref().is_none_or(|word| known.contains(&word));
        if !agent.tolerations.iter().all(|toleration| {
            is_among(&toleration.operator, &["Exists", "Equal"])
                && is_among(&toleration.effect, &["", "NoSchedule", "PreferNoSchedule", "NoExecute"])
        }) {
            return Err("a toleration's operator must be Exists or Equal, and its effect NoSchedule, PreferNoSchedule or NoExecute".into());
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::MoorlineConfigStatus, k8s::view::Meta};

    fn config(spec: &str, effective: Option<&Settings>) -> view::MoorlineConfig {
        let status = MoorlineConfigStatus { effective: effective.map(Settings::to_spec), ..Default::default() };
        view::MoorlineConfig { meta: Meta::default(), spec: Ok(serde_yaml::from_str(spec).unwrap()), status }
    }

    fn flags() -> Settings {
        let mut flags = Settings::default();
        flags.network.vni = 7;
        flags.dns.owner_id = "cluster".into();
        flags
    }

    #[test]
    fn a_field_overrides_only_its_own_flag() {
        let spec = "{network: {port: 4789, mtu: 1400}, dns: {zone: Shops.Example., ownerID: ''}}";
        let (settings, ready) = resolve(&flags(), &flags(), Some(&config(spec, None)));
        let mut expected = flags();
        (expected.network.port, expected.network.mtu, expected.dns.zone) = (4789, Some(1400), "shops.example".into());
        assert_eq!((&settings, ready.is_true), (&expected, true));
        assert_eq!(Settings::default().overlaid(&settings.to_spec()), settings);
    }

    #[test]
    fn a_bad_setting_leaves_the_last_good_ones_even_after_a_restart() {
        let mut last = flags();
        last.dns.zone = "good.example".into();
        for spec in [
            "{dns: {zone: a..b}}",
            "{edge: {hubURLs: ['http://hub']}}",
            "{network: {agent: {tolerations: [{operator: exists}]}}}",
        ] {
            let (settings, ready) = resolve(&flags(), &flags(), Some(&config(spec, Some(&last))));
            assert_eq!((&settings, ready.reason), (&last, "Invalid"));
        }
    }

    #[test]
    fn running_agents_change_their_data_path_only_with_consent() {
        let mut last = flags();
        last.network.agent.enabled = true;
        let mut config = config("{network: {agent: {enabled: true}, vni: 9, masquerade: false}}", Some(&last));
        let (held, ready) = resolve(&flags(), &last, Some(&config));
        assert_eq!((held.network.vni, held.network.masquerade, ready.reason), (7, false, "DisruptionNotAllowed"));

        config.meta.annotations.insert(ALLOW_DISRUPTION.into(), "true".into());
        assert_eq!(resolve(&flags(), &last, Some(&config)).0.network.vni, 9);
    }
}
