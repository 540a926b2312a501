//! The reasons of EdgeSyncs and of the Nodes that they select.

use strum::{EnumString, IntoStaticStr, VariantNames};

/// The reasons in an EdgeSync's conditions and in `status.lagging`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, EnumString, VariantNames)]
pub enum EdgeSyncReason {
    // The condition `Ready`.
    Serving,
    Invalid,
    WatchFailed,
    Throttled,
    NamespaceOverLimit,
    ExtraForbidden,
    ExtraUnknown,
    ExtraUnavailable,
    ExtraRefused,
    RBACForbidden,
    SiteTooLarge,
    Deleting,
    // The condition `InSync`, while no node lags.
    InSync,
    NoNodes,
    NotReady,
    // Why a node lags. `InSync` takes the reason of the first such node.
    Syncing,
    Behind,
    StoreFailed,
    Disconnected,
    NoHubURL,
}

/// The reasons of a Node's condition `MoorlineEdgeSynced`, and of the Events about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, EnumString, VariantNames)]
pub enum EdgeNodeReason {
    InSync,
    Syncing,
    Behind,
    StoreFailed,
    NeverConnected,
    DaemonStopped,
    ConnectionClosed,
    LinkLost,
    Refused,
}

/// The reasons of a Node's condition `MoorlineEdgeProblem`, which the edge daemon writes. The most urgent comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, EnumString, VariantNames)]
pub enum EdgeProblemReason {
    CertificateNotRenewed,
    InClusterAPIUnavailable,
    SitePortUnavailable,
    NeighbourUnreachable,
    ImagesNotPinned,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reasons_keep_their_released_text() {
        assert_eq!(
            EdgeSyncReason::VARIANTS.join(" "),
            "Serving Invalid WatchFailed Throttled NamespaceOverLimit ExtraForbidden ExtraUnknown ExtraUnavailable \
             ExtraRefused RBACForbidden SiteTooLarge Deleting InSync NoNodes NotReady Syncing Behind StoreFailed \
             Disconnected NoHubURL"
        );
        assert_eq!(
            EdgeNodeReason::VARIANTS.join(" "),
            "InSync Syncing Behind StoreFailed NeverConnected DaemonStopped ConnectionClosed LinkLost Refused"
        );
    }
}
