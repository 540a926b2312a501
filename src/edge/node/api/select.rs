//! Label and field selectors, as they come in a query.

use serde_json::Value;

use super::{
    request::{Query, Target},
    response::Refused,
};
use crate::{
    edge::{
        object::{Id, Object},
        resource,
        resource::Resource,
    },
    k8s::selector::Labels,
};

#[derive(Clone, Debug, PartialEq)]
enum Test {
    Exists,
    In(Vec<String>),
    Above(i64),
    Below(i64),
}

#[derive(Clone, Debug, PartialEq)]
struct Term {
    key: String,
    test: Test,
    negated: bool,
}

impl Term {
    fn equality(key: &str, value: &str, negated: bool) -> Self {
        Self { key: key.into(), test: Test::In(vec![value.into()]), negated }
    }

    fn holds(&self, value: Option<&str>) -> bool {
        let passes = value.is_some_and(|value| match &self.test {
            Test::Exists => true,
            Test::In(values) => values.iter().any(|listed| listed == value),
            Test::Above(bound) => value.parse().is_ok_and(|number: i64| number > *bound),
            Test::Below(bound) => value.parse().is_ok_and(|number: i64| number < *bound),
        });
        passes != self.negated
    }
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_./".contains(c)
}

fn label_terms(text: &str) -> Option<Vec<Term>> {
    let mut in_brackets = false;
    let is_separator = |c| {
        in_brackets = c == '(' || (in_brackets && c != ')');
        c == ',' && !in_brackets
    };
    if text.trim().is_empty() { Some(Vec::new()) } else { text.split(is_separator).map(label_term).collect() }
}

fn label_term(text: &str) -> Option<Term> {
    let value = |text: &str| text.trim().chars().all(is_word).then(|| text.trim().to_owned());
    if let Some(key) = text.trim().strip_prefix('!') {
        return Some(Term { key: value(key).filter(|key| !key.is_empty())?, test: Test::Exists, negated: true });
    }
    let text = text.trim();
    let (key, rest) = text.split_at(text.find(|c| !is_word(c)).unwrap_or(text.len()));
    let rest = rest.trim_start();
    let operator = ["notin", "in", "!=", "==", "=", ">", "<", ""].into_iter().find(|known| rest.starts_with(known))?;
    let operand = rest[operator.len()..].trim();
    let test = match operator {
        "" => operand.is_empty().then_some(Test::Exists)?,
        ">" => Test::Above(operand.parse().ok()?),
        "<" => Test::Below(operand.parse().ok()?),
        "in" | "notin" => {
            Test::In(operand.strip_prefix('(')?.strip_suffix(')')?.split(',').map(value).collect::<Option<_>>()?)
        }
        _ => Test::In(vec![value(operand)?]),
    };
    (!key.is_empty()).then(|| Term { key: key.into(), test, negated: ["notin", "!="].contains(&operator) })
}

fn field_terms(text: &str) -> Option<Vec<Term>> {
    let mut is_escaped = false;
    let is_separator = |c| {
        let was_escaped = is_escaped;
        is_escaped = c == '\\' && !was_escaped;
        c == ',' && !was_escaped
    };
    let term = |text: &str| {
        let (key, escaped) = text.split_once('=')?;
        let mut characters = escaped.strip_prefix('=').unwrap_or(escaped).chars();
        let value: String =
            std::iter::from_fn(|| characters.next().and_then(|c| if c == '\\' { characters.next() } else { Some(c) }))
                .collect();
        Some(Term::equality(key.trim_end_matches('!').trim(), &value, key.ends_with('!')))
    };
    text.split(is_separator).filter(|text| !text.is_empty()).map(term).collect()
}

/// What a field reads as when it is absent, or `None` if the API server does not select by it either.
fn default_of(resource: &str, field: &str) -> Option<&'static str> {
    match (resource, field) {
        (_, "metadata.name" | "metadata.namespace")
        | ("v1/pods", "spec.nodeName" | "spec.restartPolicy" | "spec.schedulerName" | "spec.serviceAccountName")
        | ("v1/pods", "status.phase" | "status.podIP" | "status.nominatedNodeName")
        | ("v1/services", "spec.clusterIP" | "spec.type")
        | ("v1/secrets", "type")
        | ("v1/namespaces", "status.phase") => Some(""),
        ("v1/pods", "spec.hostNetwork") | ("v1/nodes", "spec.unschedulable") => Some("false"),
        _ => resource::built_in_kind(resource).is_none().then_some(""),
    }
}

pub struct Filter {
    pub namespace: Option<String>,
    labels: Vec<Term>,
    fields: Vec<Term>,
}

impl Filter {
    pub fn new(resource: &Resource, target: &Target, query: &Query) -> Result<Self, Refused> {
        let unreadable = |text: &str| Refused::bad_request(format!("{text:?} is not a selector"));
        let labels = label_terms(&query.labels).ok_or_else(|| unreadable(&query.labels))?;
        let fields = field_terms(&query.fields).ok_or_else(|| unreadable(&query.fields))?;
        if let Some(term) = fields.iter().find(|term| default_of(&resource.name(), &term.key).is_none()) {
            return Err(Refused::bad_request(format!("field label not supported: {}", term.key)));
        }
        let mut filter = Self { namespace: target.namespace.clone(), labels, fields };
        target.name.iter().for_each(|name| filter.only_named(name));
        Ok(filter)
    }

    pub fn only_named(&mut self, name: &str) {
        self.fields.insert(0, Term::equality("metadata.name", name, false));
    }

    /// The name of the one object that it asks for, as the kubelet's lists and watches of Secrets do.
    pub fn name(&self) -> Option<&str> {
        self.fields.iter().find_map(|term| match &term.test {
            Test::In(names) if term.key == "metadata.name" && !term.negated => names.first().map(String::as_str),
            _ => None,
        })
    }

    pub fn matches(&self, id: &Id, object: &Object) -> bool {
        let mut decoded = None;
        let mut field_holds = |term: &Term| match term.key.as_str() {
            "metadata.name" => term.holds(Some(id.name())),
            "metadata.namespace" => term.holds(Some(id.namespace())),
            path => match path
                .split('.')
                .fold(&*decoded.get_or_insert_with(|| object.read::<Value>()), |at, step| &at[step])
            {
                Value::Null => term.holds(default_of(id.resource(), path)),
                Value::String(value) => term.holds(Some(value)),
                value => term.holds(Some(&value.to_string())),
            },
        };
        self.namespace.as_deref().is_none_or(|namespace| namespace == id.namespace())
            && self.fields.iter().all(&mut field_holds)
            && (self.labels.is_empty() || all_hold(&self.labels, &object.labels()))
    }
}

fn all_hold(terms: &[Term], labels: &Labels) -> bool {
    terms.iter().all(|term| term.holds(labels.get(&term.key).map(String::as_str)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn label_selectors_mean_what_they_mean_to_the_api_server() {
        let labels: Labels = [("app".into(), "web".into()), ("tier".into(), "2".into())].into_iter().collect();
        for (selector, holds) in [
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
            assert_eq!(all_hold(&label_terms(selector).unwrap(), &labels), holds, "{selector}");
        }
        for nonsense in ["=web", "app in web", "app in (a", "a b", "a,,b", "!", "a=b=c", "a>b"] {
            assert_eq!(label_terms(nonsense), None, "{nonsense}");
        }
    }

    #[test]
    fn any_value_survives_a_field_selector_and_no_text_panics() {
        let mut random = fastrand::Rng::with_seed(1);
        let alphabet: Vec<char> = r"ab1=,\!()<> in/é".chars().collect();
        for _ in 0..20_000 {
            let text: String = (0..random.usize(..10)).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
            let _ = (label_terms(&text), field_terms(&text));
            let escaped = text.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
            let expected = vec![Term::equality("a", &text, true), Term::equality("b", &text, false)];
            assert_eq!(field_terms(&format!("a!={escaped},b={escaped}")), Some(expected));
        }
    }
}
