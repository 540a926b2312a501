//! Parses label and field selectors from their text in a query, which kube has no parser for.

use crate::k8s::selector::Labels;

#[derive(Clone, Debug, PartialEq)]
enum Operator {
    Exists,
    In(Vec<String>),
    GreaterThan(i64),
    LessThan(i64),
}

/// One of a selector's comma-separated parts.
#[derive(Clone, Debug, PartialEq)]
pub struct Requirement {
    pub key: String,
    operator: Operator,
    negated: bool,
}

impl Requirement {
    pub fn equality(key: &str, value: &str, negated: bool) -> Self {
        Self { key: key.into(), operator: Operator::In(vec![value.into()]), negated }
    }

    /// The value that the key must have, if this is a field selector's `key=value`.
    pub fn required_value(&self) -> Option<&str> {
        match &self.operator {
            Operator::In(values) if !self.negated => values.first().map(String::as_str),
            _ => None,
        }
    }

    /// `value` is `None` if the object lacks the key.
    pub fn matches(&self, value: Option<&str>) -> bool {
        let is_met = value.is_some_and(|value| match &self.operator {
            Operator::Exists => true,
            Operator::In(values) => values.iter().any(|listed| listed == value),
            Operator::GreaterThan(bound) => value.parse().is_ok_and(|number: i64| number > *bound),
            Operator::LessThan(bound) => value.parse().is_ok_and(|number: i64| number < *bound),
        });
        is_met != self.negated
    }
}

pub fn labels_match(selector: &[Requirement], labels: &Labels) -> bool {
    selector.iter().all(|requirement| requirement.matches(labels.get(&requirement.key).map(String::as_str)))
}

/// `None` if the text is not a label selector.
pub fn parse_labels(text: &str) -> Option<Vec<Requirement>> {
    if text.trim().is_empty() {
        return Some(Vec::new());
    }
    let mut in_parentheses = false;
    let is_separator = |c| {
        in_parentheses = c == '(' || (in_parentheses && c != ')');
        c == ',' && !in_parentheses
    };
    text.split(is_separator).map(|part| parse_label_requirement(part.trim())).collect()
}

fn is_label_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_./".contains(c)
}

/// A label's key or value, which may be empty.
fn parse_word(text: &str) -> Option<String> {
    text.trim().chars().all(is_label_char).then(|| text.trim().to_owned())
}

fn parse_label_requirement(text: &str) -> Option<Requirement> {
    if let Some(key) = text.strip_prefix('!') {
        let key = parse_word(key).filter(|key| !key.is_empty())?;
        return Some(Requirement { key, operator: Operator::Exists, negated: true });
    }
    let (key, rest) = text.split_at(text.find(|c| !is_label_char(c)).unwrap_or(text.len()));
    let rest = rest.trim_start();
    let symbol = ["notin", "in", "!=", "==", "=", ">", "<", ""].into_iter().find(|symbol| rest.starts_with(symbol))?;
    let operand = rest[symbol.len()..].trim();
    let operator = match symbol {
        "" if operand.is_empty() => Operator::Exists,
        "=" | "==" | "!=" => Operator::In(vec![parse_word(operand)?]),
        ">" => Operator::GreaterThan(operand.parse().ok()?),
        "<" => Operator::LessThan(operand.parse().ok()?),
        "in" | "notin" => {
            let values = operand.strip_prefix('(')?.strip_suffix(')')?;
            Operator::In(values.split(',').map(parse_word).collect::<Option<_>>()?)
        }
        _ => return None,
    };
    (!key.is_empty()).then(|| Requirement { key: key.into(), operator, negated: matches!(symbol, "notin" | "!=") })
}

/// `None` if the text is not a field selector. A backslash escapes the next character of a value.
pub fn parse_fields(text: &str) -> Option<Vec<Requirement>> {
    let mut escapes_next = false;
    let is_separator = |c| {
        let is_escaped = escapes_next;
        escapes_next = c == '\\' && !is_escaped;
        c == ',' && !is_escaped
    };
    text.split(is_separator).filter(|part| !part.is_empty()).map(parse_field_requirement).collect()
}

fn parse_field_requirement(text: &str) -> Option<Requirement> {
    let (key, escaped) = text.split_once('=')?;
    let mut characters = escaped.strip_prefix('=').unwrap_or(escaped).chars();
    let mut value = String::new();
    while let Some(c) = characters.next() {
        value.extend(if c == '\\' { characters.next() } else { Some(c) });
    }
    Some(Requirement::equality(key.trim_end_matches('!').trim(), &value, key.ends_with('!')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_selectors_match_as_in_the_api_server() {
        let labels: Labels = [("app".into(), "web".into()), ("tier".into(), "2".into())].into_iter().collect();
        for (selector, expected) in [
            ("", true),
            ("app = web, tier==2", true),
            ("app!=web", false),
            ("gone!=web", true),
            ("!service.kubernetes.io/headless,app", true),
            ("app in (db, web),tier notin (1,3)", true),
            ("gone notin (a)", true),
            ("gone in ()", false),
            ("tier>1,tier<2", false),
        ] {
            assert_eq!(labels_match(&parse_labels(selector).unwrap(), &labels), expected, "{selector}");
        }
        for nonsense in ["=web", "app in web", "app in (a", "a b", "a,,b", "!", "a=b=c", "a>b"] {
            assert_eq!(parse_labels(nonsense), None, "{nonsense}");
        }
    }

    #[test]
    fn any_escaped_value_survives_a_field_selector() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet: Vec<char> = r"ab1=,\!()<> in/é".chars().collect();
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..10)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let _ = (parse_labels(&text), parse_fields(&text));
            let escaped = text.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
            let expected = vec![Requirement::equality("a", &text, true), Requirement::equality("b", &text, false)];
            assert_eq!(parse_fields(&format!("a!={escaped},b={escaped}")), Some(expected));
        }
    }
}
