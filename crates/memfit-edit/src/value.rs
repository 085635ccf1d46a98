//! How the user's value is spelt in a file.

use serde_json::Value;

use crate::{Format, Place};

/// JSON's spelling of texts is also that of the others.
pub fn literal(value: &str, place: &Place, format: Format) -> String {
    // Whoever quoted a number wanted text, as for a variable of the environment.
    let wants_text = place.text.as_deref().is_some_and(|old| number(old, format).is_some());
    if let Some(number) = number(value, format).filter(|_| !wants_text) {
        return if place.is_float { format!("!!float {number}") } else { number };
    }
    match (value, format == Format::Python) {
        ("true" | "True", true) => "True".to_owned(),
        ("false" | "False", true) => "False".to_owned(),
        ("true" | "True" | "false" | "False", false) => value.to_lowercase(),
        _ => quoted(&serde_json::from_str::<String>(value).unwrap_or_else(|_| value.to_owned())),
    }
}

/// The format's own spelling, if this is a number. One with a leading zero, such as `007`, is text.
fn number(typed: &str, format: Format) -> Option<String> {
    let (sign, rest) = typed.strip_prefix('-').map_or(("", typed), |rest| ("-", rest));
    let (digits, exponent) =
        rest.split_once(['e', 'E']).map_or((rest, None), |(digits, power)| (digits, Some(power)));
    let is_yaml_power = format == Format::Yaml && exponent.is_some();
    let digits = match digits.split_once('.') {
        Some(("", fraction)) => format!("0.{fraction}"),
        Some((whole, "")) => format!("{whole}.0"),
        // To PyYAML, a power of ten is a number only with a point before it and with its sign.
        None if is_yaml_power => format!("{digits}.0"),
        _ => digits.to_owned(),
    };
    let plus = if is_yaml_power && exponent.is_some_and(|it| !it.starts_with(['-', '+'])) { "+" } else { "" };
    let spelt =
        format!("{sign}{digits}{}", exponent.map_or(String::new(), |power| format!("e{plus}{power}")));
    (spelt == spelt.trim() && serde_json::from_str::<serde_json::Number>(&spelt).is_ok()).then_some(spelt)
}

/// YAML and TOML take some characters only as escapes.
fn quoted(text: &str) -> String {
    let escape = |letter: char| match letter {
        '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' => format!("\\u{:04x}", u32::from(letter)),
        _ => letter.to_string(),
    };
    Value::from(text).to_string().chars().map(escape).collect()
}
