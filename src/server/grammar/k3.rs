//! The grammar of K3's replies. Closing tags that the parser can do without are optional.
//!
//! K3 writes each argument as an element, and strings without quotes, so a strict tool's schema is taken apart
//! by property. Where that cannot be done exactly, the call has the format's other form: one element of JSON.

use serde_json::{Map, Value};

use super::reply::{Writer, literal};
use super::schema::{self, children, measure};
use crate::server::error::ApiError;
use crate::text::control::{K3_CLOSE, K3_OPEN, K3_SEP, k3_attribute};

/// Keywords that demand nothing.
#[rustfmt::skip]
const ANNOTATIONS: [&str; 10] =
    ["title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment", "$schema", "x-guidance"];
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// What taking schemas apart may add to a grammar: each property with a `$ref` gets a copy of the definitions.
const ARGUMENT_BYTES: usize = 256 << 10;
/// How far `anyOf` and `$ref` are followed to find an argument's types.
const MAX_DEPTH: usize = 8;
/// Each value of an `enum` is an alternative, and llguidance follows only so many at once.
const MAX_CONSTANTS: usize = 256;

/// Writes the rules, and returns the body of `start`.
pub(super) fn write(writer: &mut Writer, thinks: bool) -> Result<String, ApiError> {
    for (name, spelling) in [("open", K3_OPEN), ("close", K3_CLOSE), ("sep", K3_SEP)] {
        writer.rule(name, writer.control(spelling)?);
    }
    for name in ["think", "response", "tools", "call", "argument", "json", "message"] {
        writer.rule(&format!("end_{name}"), format!("close {} sep", literal(name)));
    }
    writer.rule("answer", writer.answer("end_response?"));
    let may_call = !writer.demands.tools.is_empty();
    if may_call {
        write_calls(writer);
    }
    let or_calls = if may_call { "| calls" } else { "" };
    Ok(if thinks {
        format!(r#"TEXT? end_think? (open "response" sep answer {or_calls}) end_message?"#)
    } else {
        "answer end_message?".into()
    })
}

fn write_calls(writer: &mut Writer) {
    let as_json = |rule: &str| format!(r#"open "json type=\"object\"" sep {rule} end_json"#);
    writer.rule("INDEX", r#"/[0-9]{1,6}"/"#);
    writer.rule("ARGUMENT", r#"/argument key="[^"]*" type="(string|number|boolean|null|object|array)"/"#);
    writer.rule("any_arguments", format!("(open ARGUMENT sep TEXT? end_argument)* | {}", as_json("object")));
    let mut left_bytes = ARGUMENT_BYTES;
    writer.call_rule(|tool, json_rule| {
        let arguments = tool.parameters.as_ref().map_or("any_arguments".into(), |schema| {
            let mut arguments = Arguments { root: &schema.json, left_bytes: &mut left_bytes };
            arguments.elements().unwrap_or_else(|| as_json(json_rule))
        });
        let tag = literal(&format!("call tool=\"{}\" index=\"", k3_attribute(&tool.name)));
        format!("{tag} INDEX sep {arguments}")
    });
    writer.rule("calls", r#"open "tools" sep (open call end_call)+ end_tools?"#);
}

/// Takes one tool's schema apart. Each method gives `None` where that would not be exact.
struct Arguments<'a> {
    root: &'a Value,
    left_bytes: &'a mut usize,
}

/// A value of the `type` attribute, and the grammar of the element's body.
type Form = (&'static str, String);

impl Arguments<'_> {
    /// An element for each property, in the schema's order.
    fn elements(&mut self) -> Option<String> {
        let (root, none) = (self.root, Map::new());
        let properties = root.get("properties").map_or(Some(&none), Value::as_object)?;
        let required =
            root.get("required").map_or(Some(&[][..]), |names| Some(names.as_array()?.as_slice()))?;
        let is_closed =
            root.get("additionalProperties").map_or(!properties.is_empty(), |other| other == false);
        let keywords =
            [&["type", "properties", "required", "additionalProperties"][..], &DEFINITIONS].concat();
        let is_declared = |name: &Value| name.as_str().is_some_and(|name| properties.contains_key(name));
        if !(is_closed
            && has_only(root, &keywords)
            && required.iter().all(is_declared)
            && refers_to_definitions(root))
        {
            return None;
        }
        let mut elements = String::new();
        for (key, property) in properties {
            let mut forms = Vec::new();
            for (kind, body) in self.forms(property, MAX_DEPTH).filter(|forms| !forms.is_empty())? {
                let tag = literal(&format!("argument key=\"{}\" type=\"{kind}\"", k3_attribute(key)));
                forms.push(format!("{} sep {body}", self.spend(tag)?));
            }
            let optional = if required.iter().any(|name| name == key) { "" } else { "?" };
            elements += &format!(" (open ({}) end_argument){optional}", forms.join(" | "));
        }
        Some(elements)
    }

    fn forms(&mut self, schema: &Value, depth: usize) -> Option<Vec<Form>> {
        let depth = depth.checked_sub(1)?;
        if let Some(target) = schema["$ref"].as_str().filter(|_| has_only(schema, &["$ref"])) {
            return self.forms(self.root.pointer(target.strip_prefix('#')?)?, depth);
        } else if let Some(options) = schema["anyOf"].as_array().filter(|_| has_only(schema, &["anyOf"])) {
            let can_fit = |option: &&Value| !option["enum"].as_array().is_some_and(Vec::is_empty);
            let forms = options
                .iter()
                .filter(can_fit)
                .map(|option| self.forms(option, depth).filter(|forms| !forms.is_empty()));
            return Some(forms.collect::<Option<Vec<_>>>()?.concat());
        }
        let types = match &schema["type"] {
            Value::Null => Vec::new(),
            Value::Array(types) => types.iter().map(Value::as_str).collect::<Option<_>>()?,
            one => vec![one.as_str()?],
        };
        let constants = match (schema.get("const"), schema.get("enum")) {
            (None, None) => return types.into_iter().map(|name| self.typed(schema, name)).collect(),
            (Some(one), _) if has_only(schema, &["type", "const"]) => std::slice::from_ref(one),
            (_, Some(Value::Array(several)))
                if several.len() <= MAX_CONSTANTS && has_only(schema, &["type", "enum"]) =>
            {
                several
            }
            _ => return None,
        };
        let has_type = |value: &&Value| {
            types.is_empty() || types.contains(&kind(value)) || value.is_i64() && types.contains(&"integer")
        };
        let forms = constants.iter().filter(has_type).map(|value| {
            let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
            Some((kind(value), self.spend(literal(&text))?))
        });
        forms.collect()
    }

    /// The values of one of a schema's types.
    fn typed(&mut self, schema: &Value, name: &str) -> Option<Form> {
        if name == "string" {
            let length = |keyword, absent: &str| {
                schema.get(keyword).map_or(Some(absent.into()), |length| {
                    Some(u32::try_from(length.as_u64()?).ok()?.to_string())
                })
            };
            let body = match (length("minLength", "0")?.as_str(), length("maxLength", "")?) {
                _ if !has_only(schema, &["type", "minLength", "maxLength"]) => return None,
                ("0", most) if most.is_empty() => "TEXT?".into(),
                ("0", most) if most == "0" => literal(""),
                ("0", most) => format!("/(?s:.{{1,{most}}})/?"),
                (least, most) => format!("/(?s:.{{{least},{most}}})/"),
            };
            return Some(("string", self.spend(body)?));
        }
        let kinds = ["number", "boolean", "null", "object", "array"];
        let kind = kinds.into_iter().find(|&kind| kind == name || (kind, name) == ("number", "integer"))?;
        let mut narrowed = schema.clone();
        narrowed["type"] = name.into();
        if measure(schema).1 > 0 {
            for keyword in DEFINITIONS {
                narrowed[keyword] = self.root.get(keyword).cloned().unwrap_or(Map::new().into());
            }
        }
        Some((kind, self.spend(schema::lark(narrowed))?))
    }

    fn spend(&mut self, text: String) -> Option<String> {
        *self.left_bytes = self.left_bytes.checked_sub(text.len())?;
        Some(text)
    }
}

fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Whether a schema demands nothing but by these keywords.
fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let is_listed = |key: &String| keywords.contains(&key.as_str()) || ANNOTATIONS.contains(&key.as_str());
    schema.as_object().is_some_and(|members| members.keys().all(is_listed))
}

/// Whether every `$ref` keeps its meaning in a part of the schema that has a copy of the definitions.
fn refers_to_definitions(schema: &Value) -> bool {
    let is_definition =
        |target: &str| DEFINITIONS.iter().any(|name| target.starts_with(&format!("#/{name}/")));
    schema["$ref"].as_str().is_none_or(is_definition)
        && !schema["$id"].is_string()
        && children(schema).all(refers_to_definitions)
}
