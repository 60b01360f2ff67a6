//! Look-ups in a `config.json`, where a null key counts as absent.

use std::path::Path;

use serde_json::Value;

pub(crate) fn read(path: &Path) -> Vec<u8> {
    std::fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

pub(crate) fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&read(path)).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

#[derive(Clone, Copy)]
pub(crate) struct Config<'a>(pub &'a Value);

impl Config<'_> {
    pub fn section(self, key: &str) -> Self {
        Self(&self.0[key])
    }

    /// The decoder's keys, which K3 nests.
    pub fn decoder(self) -> Self {
        if self.is_k3() { self.section("text_config") } else { self }
    }

    pub fn decoder_prefix(self) -> &'static str {
        if self.is_k3() { "language_model." } else { "" }
    }

    pub fn is_k3(self) -> bool {
        self.0["model_type"] == "kimi_k3"
    }

    pub fn is_granite(self) -> bool {
        self.0["model_type"] == "granitemoe"
    }

    pub fn flag(self, key: &str) -> bool {
        self.0[key] == true
    }

    pub fn optional_number(self, key: &str) -> Option<f64> {
        self.0[key].as_f64()
    }

    pub fn optional_size(self, key: &str) -> Option<usize> {
        self.0[key].as_u64().map(|size| size as usize)
    }

    pub fn number(self, key: &str) -> f64 {
        self.optional_number(key).unwrap_or_else(|| panic!("the config has no number `{key}`"))
    }

    pub fn size(self, key: &str) -> usize {
        self.optional_size(key).unwrap_or_else(|| panic!("the config has no size `{key}`"))
    }

    /// Whether Kimi's `layer` uses KDA. The list counts from 1.
    pub fn uses_kda(self, layer: usize) -> bool {
        let layers =
            self.0["linear_attn_config"]["kda_layers"].as_array().expect("the config has no `kda_layers`");
        layers.contains(&(layer + 1).into())
    }

    pub fn granite_head_width(self) -> usize {
        self.optional_size("head_dim").unwrap_or(self.size("hidden_size") / self.size("num_attention_heads"))
    }
}
