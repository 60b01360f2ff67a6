//! JSON as the publishers' Python writes it, since its spelling decides the token ids.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;

/// The layout arguments of Python's `json.dumps`.
pub(super) struct Layout<'a> {
    pub indent: Option<usize>,
    pub comma: &'a str,
    pub colon: &'a str,
}

impl Layout<'_> {
    pub fn dump(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(&mut out, value, 0);
        out
    }

    fn write(&self, out: &mut String, value: &Value, depth: usize) {
        match value {
            Value::Array(items) => self.write_items(out, ['[', ']'], items.iter().map(|v| (None, v)), depth),
            Value::Object(map) => {
                self.write_items(out, ['{', '}'], map.iter().map(|(k, v)| (Some(k.as_str()), v)), depth);
            }
            other => match other.as_f64() {
                Some(number) if other.is_f64() => out.push_str(&float(number)),
                _ => out.push_str(&other.to_string()),
            },
        }
    }

    fn write_items<'v>(
        &self,
        out: &mut String,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'v str>, &'v Value)>,
        depth: usize,
    ) {
        let count = items.len();
        out.push(open);
        for (index, (key, value)) in items.enumerate() {
            self.start_line(out, depth + 1);
            if let Some(key) = key {
                out.push_str(&quote(key));
                out.push_str(self.colon);
            }
            self.write(out, value, depth + 1);
            if index + 1 < count { out.push_str(self.comma) } else { self.start_line(out, depth) }
        }
        out.push(close);
    }

    fn start_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }
}

/// Rust and Python choose the same digits and notation; Python signs and pads the exponent.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    match exponent.strip_prefix('-') {
        Some(magnitude) => format!("{digits}e-{magnitude:0>2}"),
        None => format!("{digits}e+{exponent:0>2}"),
    }
}

/// Keys sorted at every depth, and no spaces.
pub(super) fn canonical(value: impl Into<Value>) -> String {
    let mut value = value.into();
    value.sort_all_objects();
    Layout { indent: None, comma: ",", colon: ":" }.dump(&value)
}

/// The text as a JSON string.
pub(super) fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

pub(super) fn is_valid(text: &str) -> bool {
    serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}

/// An object's members in their written order.
pub(super) struct Members<K, V>(pub Vec<(K, V)>);

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Deserialize<'de> for Members<K, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(MembersVisitor(PhantomData))
    }
}

struct MembersVisitor<K, V>(PhantomData<(K, V)>);

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Visitor<'de> for MembersVisitor<K, V> {
    type Value = Members<K, V>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Members)
    }
}
