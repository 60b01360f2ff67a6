//! How to reach a hub, and how patient to be with it.

use std::sync::Arc;
use std::time::Duration;

use ureq::Proxy;

/// How to reach a hub. It has no `Debug`, so that the token stays out of logs.
#[derive(Clone)]
pub struct HubSettings {
    /// The address of the hub or of a mirror.
    pub endpoint: String,
    /// An access token, for gated and private models. Only the endpoint's own host and port ever get it.
    pub token: Option<String>,
    /// The proxy to go through.
    pub proxy: Option<Proxy>,
    /// How many requests in a row may bring nothing before a read fails.
    pub attempts: u32,
    /// The pause after a first failure. It doubles with each further one, up to 30 seconds.
    pub first_pause: Duration,
    /// How long a connection may stay silent before it counts as failed.
    pub stall_timeout: Duration,
    /// Hears of each fault that will be tried again.
    pub on_retry: OnRetry,
}

/// Takes a file's name, what went wrong with it, and the pause before the next attempt.
pub type OnRetry = Arc<dyn Fn(&str, &str, Duration) + Send + Sync>;

impl Default for HubSettings {
    /// The public hub, with patience for an outage of about three minutes.
    fn default() -> Self {
        Self {
            endpoint: "https://huggingface.co".to_owned(),
            token: None,
            proxy: None,
            attempts: 12,
            first_pause: Duration::from_millis(500),
            stall_timeout: Duration::from_secs(30),
            on_retry: Arc::new(|_, _, _| ()),
        }
    }
}

impl HubSettings {
    /// The defaults, changed by `HF_ENDPOINT`, `HF_TOKEN`, `ALL_PROXY`, `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.
    pub fn from_env() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let defaults = Self::default();
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or(defaults.endpoint),
            token: variable("HF_TOKEN"),
            proxy: Proxy::try_from_env(),
            ..defaults
        }
    }
}
