//! Rewrites a schema's keywords into forms that llguidance takes. What fits the result fits the original.
//!
//! llguidance's own `lenient` option would also drop real demands, such as `uniqueItems`.

use serde_json::{Map, Value, json};

/// The longest `minLength`, and the longest `maxLength` that is counted from the start of a reply.
const COUNTED_CHARACTERS: u64 = 10_000;
/// To llguidance this length is no bound, and a larger one is an error.
const ANY_LENGTH: u64 = u32::MAX as u64;
/// llguidance takes the whole part of a bound as an `i64`.
const LARGEST_BOUND: f64 = (i64::MAX as f64).next_down();
/// Those that llguidance enforces. Any other is an annotation.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// Keywords that hold data, and no schemas.
const DATA: [&str; 4] = ["const", "enum", "default", "examples"];
/// Keywords whose members are names, and no keywords.
const NAMING: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];

pub(super) type Keywords = Map<String, Value>;

/// Visits a schema and those in it. A `$ref` may lead into an unknown keyword, so these are entered too.
pub(super) fn visit(schema: &mut Value, visitor: &mut impl FnMut(&mut Keywords)) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|schema| visit(schema, visitor)),
        Value::Object(keywords) => {
            visitor(keywords);
            for (keyword, value) in keywords {
                match value {
                    _ if DATA.contains(&keyword.as_str()) => {}
                    Value::Object(named) if NAMING.contains(&keyword.as_str()) => {
                        named.values_mut().for_each(|schema| visit(schema, visitor));
                    }
                    _ => visit(value, visitor),
                }
            }
        }
        _ => {}
    }
}

/// The error says which keyword is beyond its limit.
pub(super) fn rewrite(keywords: &mut Keywords) -> Result<(), String> {
    keywords.retain(|keyword, value| !demands_nothing(keyword, value));
    // Nothing fits this. It stays in its `anyOf`, since a `$ref` may count the options.
    if keywords.get("not").is_some_and(takes_anything) {
        keywords.shift_remove("not");
        keywords.insert("enum".into(), json!([]));
    }
    for (keyword, value) in keywords {
        let Some(bound) = value.as_f64() else { continue };
        // The float nearest to a long integer may lie outside the range that the integer bounds.
        let is_long = bound.abs() >= f64::from(f64::MANTISSA_DIGITS).exp2();
        let inward = match keyword.as_str() {
            "minimum" | "exclusiveMinimum" if is_long => bound.next_up().max(-LARGEST_BOUND),
            "maximum" | "exclusiveMaximum" if is_long => bound.next_down().min(LARGEST_BOUND),
            "maxLength" if bound > ANY_LENGTH as f64 => {
                *value = ANY_LENGTH.into();
                continue;
            }
            "minLength" if bound > COUNTED_CHARACTERS as f64 => {
                return Err(format!("minLength is {value}; the limit is {COUNTED_CHARACTERS}"));
            }
            _ => continue,
        };
        if inward.abs() > LARGEST_BOUND {
            return Err(format!("{keyword} is {value}, which leaves no number of up to 63 bits"));
        }
        *value = inward.into();
    }
    Ok(())
}

/// Lifts a `maxLength` that is long, and returns it. The keyword stays, as K3's form of a call depends on it.
pub(super) fn lift_long_length(keywords: &mut Keywords) -> Option<usize> {
    let value = keywords.get_mut("maxLength")?;
    let length = value.as_u64().filter(|length| (COUNTED_CHARACTERS + 1..ANY_LENGTH).contains(length))?;
    *value = ANY_LENGTH.into();
    Some(length as usize)
}

fn demands_nothing(keyword: &str, value: &Value) -> bool {
    match (keyword, value) {
        (_, Value::Null) => keyword != "const",
        ("format", Value::String(format)) => !FORMATS.contains(&format.as_str()),
        ("propertyNames", names) => takes_anything(names) || *names == json!({"type": "string"}),
        ("uniqueItems", is_demanded) => is_demanded == false,
        _ => false,
    }
}

fn takes_anything(schema: &Value) -> bool {
    schema == true || schema.as_object().is_some_and(Map::is_empty)
}
