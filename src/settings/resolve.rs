//! Decides which settings are in effect. The decision is pure, so every replica reaches the same one.

use super::Settings;
use crate::{
    api::{Backend, reasons::config::ConfigReason},
    controller::conditions::{self, ConditionUpdate, READY},
    k8s::view::MoorlineConfig,
};

const ALLOW_DISRUPTION: &str = "moorline.dev/allow-disruption";
pub const HOW_TO_ALLOW_DISRUPTION: &str =
    "To go ahead, run `kubectl annotate moorlineconfig default moorline.dev/allow-disruption=true`.";

pub struct Resolved {
    pub settings: Settings,
    /// Why `settings` differ from what the spec asks for.
    pub problem: Option<ConditionUpdate<ConfigReason>>,
}

/// `in_memory` is what this replica has in effect. It stands in for `status.effective` until that has been written.
pub fn resolve(flags: &Settings, in_memory: &Settings, config: Option<&MoorlineConfig>) -> Resolved {
    let previous = match config.and_then(|config| config.status.effective.as_ref()) {
        Some(effective) => {
            let mut previous = flags.overlaid(effective);
            // `effective` always has an owner ID, whether or not anyone has chosen it.
            previous.dns.owner_id_is_default =
                flags.dns.owner_id_is_default && previous.dns.owner_id == flags.dns.owner_id;
            previous
        }
        None => in_memory.clone(),
    };
    let mut settings = match requested(flags, &previous, config) {
        Ok(settings) => settings,
        Err(error) => {
            let message = format!("{error} The last good settings stay in effect.");
            let problem = Some(ConditionUpdate::new_false(ConfigReason::Invalid, message));
            return Resolved { settings: previous, problem };
        }
    };

    let mut undisrupted = settings.network.clone();
    undisrupted.keep_tunnel_of(&previous.network);
    let agents_keep_running = previous.network.agent.enabled && settings.network.agent.enabled;
    // The wait for the agents begins only once the change is allowed, and may outlast the annotation.
    let ready = config.and_then(|config| conditions::reason_of(&config.status.conditions, READY));
    let is_under_way = settings.network.backend == Backend::Wireguard && ready == Some(ConfigReason::WaitingForAgents);
    let is_allowed = is_under_way || config.is_some_and(allows_disruption);
    let mut problem = None;
    if agents_keep_running && undisrupted != settings.network && !is_allowed {
        settings.network = undisrupted;
        let message = format!(
            "Changing backend, vni, port or wireguard.port interrupts pod traffic until every agent has switched. \
             {HOW_TO_ALLOW_DISRUPTION}"
        );
        problem = Some(ConditionUpdate::new_false(ConfigReason::DisruptionNotAllowed, message));
    }
    Resolved { settings, problem }
}

pub fn allows_disruption(config: &MoorlineConfig) -> bool {
    config.meta.annotations.get(ALLOW_DISRUPTION).is_some_and(|value| !value.eq_ignore_ascii_case("false"))
}

/// The settings that the spec asks for. The error is a sentence for the `Ready` condition.
fn requested(flags: &Settings, previous: &Settings, config: Option<&MoorlineConfig>) -> Result<Settings, String> {
    let Some(config) = config else {
        // The owner ID outlives a deleted MoorlineConfig, and the leader writes it into the replacement.
        let mut settings = flags.clone();
        settings.dns.owner_id.clone_from(&previous.dns.owner_id);
        settings.dns.owner_id_is_default = previous.dns.owner_id_is_default;
        return Ok(settings);
    };
    let spec = config.spec.as_ref().map_err(String::clone)?;
    flags.overlaid(spec).checked().map_err(|error| format!("The spec cannot be used: {error}."))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{api::MoorlineConfigStatus, k8s::view::Meta};

    fn config(spec: &str, effective: Option<&Settings>) -> MoorlineConfig {
        let status = MoorlineConfigStatus { effective: effective.map(Settings::to_spec), ..Default::default() };
        MoorlineConfig { meta: Meta::default(), spec: Ok(serde_yaml::from_str(spec).unwrap()), status }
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
        let Resolved { settings, problem } = resolve(&flags(), &flags(), Some(&config(spec, None)));
        let mut expected = flags();
        (expected.network.port, expected.network.mtu, expected.dns.zone) = (4789, Some(1400), "shops.example".into());
        assert_eq!((&settings, problem), (&expected, None));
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
            let Resolved { settings, problem } = resolve(&flags(), &flags(), Some(&config(spec, Some(&last))));
            assert_eq!((&settings, problem.unwrap().reason), (&last, ConfigReason::Invalid));
        }
    }

    #[test]
    fn running_agents_change_their_data_path_only_with_consent() {
        let mut last = flags();
        last.network.agent.enabled = true;
        let mut config = config("{network: {agent: {enabled: true}, vni: 9, masquerade: false}}", Some(&last));
        let Resolved { settings, problem } = resolve(&flags(), &last, Some(&config));
        assert_eq!((settings.network.vni, settings.network.masquerade), (7, false));
        assert_eq!(problem.unwrap().reason, ConfigReason::DisruptionNotAllowed);

        config.meta.annotations.insert(ALLOW_DISRUPTION.into(), "true".into());
        assert_eq!(resolve(&flags(), &last, Some(&config)).settings.network.vni, 9);
    }
}
