//! Reads systemd's units, and writes the words of their files.

use std::{collections::BTreeMap, path::PathBuf, process::Command};

use crate::util::{error::Error, process::output_of};

const UNIT_DIR: &str = "/etc/systemd/system";

pub fn systemctl(arguments: &[&str]) -> Result<String, Error> {
    output_of(Command::new("systemctl").args(arguments))
}

/// A unit as it was when it was read.
pub struct Unit {
    pub name: String,
    properties: BTreeMap<String, String>,
}

impl Unit {
    pub fn show(name: &str) -> Result<Self, Error> {
        let shown =
            systemctl(&["show", "--property=Id,LoadState,ActiveState,UnitFileState,MainPID,ExecStart", "--", name])
                .map_err(|error| {
                    format!("{error}; this command needs systemd, so follow the manual steps in the guide")
                })?;
        let properties: BTreeMap<String, String> = shown
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        Ok(Self { name: properties.get("Id").map_or(name, String::as_str).into(), properties })
    }

    fn property(&self, name: &str) -> &str {
        self.properties.get(name).map_or("", String::as_str)
    }

    pub fn exists(&self) -> bool {
        self.property("LoadState") == "loaded"
    }

    /// Also true between the restarts of a service that keeps failing.
    pub fn is_started(&self) -> bool {
        ["active", "activating"].contains(&self.property("ActiveState"))
    }

    pub fn is_enabled(&self) -> bool {
        self.property("UnitFileState") == "enabled"
    }

    pub fn main_process(&self) -> Option<u32> {
        self.property("MainPID").parse().ok().filter(|id| *id != 0)
    }

    /// The words of `ExecStart`, before variables are expanded.
    pub fn command_line(&self) -> Flags {
        let words = self.property("ExecStart").split(" ; ").find_map(|part| part.strip_prefix("argv[]="));
        Flags(words.unwrap_or_default().split_whitespace().map(String::from).collect())
    }

    pub fn file(&self) -> PathBuf {
        PathBuf::from(UNIT_DIR).join(&self.name)
    }

    pub fn drop_in(&self, name: &str) -> PathBuf {
        PathBuf::from(UNIT_DIR).join(format!("{}.d", self.name)).join(name)
    }
}

/// The words of a command line.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Flags(pub Vec<String>);

impl Flags {
    /// The values of a flag that takes one, whether it is written `--name=value` or `--name value`.
    pub fn all(&self, name: &str) -> Vec<&str> {
        let words = self.0.iter().enumerate();
        let value = |(index, word): (usize, _)| match flag_of(word) {
            Some((flag, Some(value))) if flag == name => Some(value),
            Some((flag, None)) if flag == name => self.0.get(index + 1).map(String::as_str),
            _ => None,
        };
        words.map(|(index, word)| (index, word.as_str())).filter_map(value).collect()
    }

    pub fn last(&self, name: &str) -> Option<&str> {
        self.all(name).pop()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|word| flag_of(word).is_some_and(|(flag, _)| flag == name))
    }

    /// Removes these flags with their values. The kubelet takes no other arguments, so a bare word is always a value.
    pub fn without(&self, names: &[&str]) -> Self {
        let mut is_in_removed = false;
        let mut is_kept = |word: &&String| {
            if word.starts_with('-') {
                is_in_removed = flag_of(word).is_some_and(|(flag, _)| names.contains(&flag));
            }
            !is_in_removed
        };
        Self(self.0.iter().filter(|word| is_kept(word)).cloned().collect())
    }

    /// As the value of `ExecStart`.
    pub fn exec_start(&self) -> String {
        Vec::from_iter(self.0.iter().map(|word| quoted(&word.replace('$', "$$")))).join(" ")
    }
}

fn flag_of(word: &str) -> Option<(&str, Option<&str>)> {
    let flag = word.strip_prefix("--")?;
    Some(flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value))))
}

/// One word of a unit file that stands for exactly this text.
pub fn quoted(text: &str) -> String {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_=/.,:".contains(c));
    if is_plain {
        return text.into();
    }
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('%', "%%"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(line: &str) -> Flags {
        Flags(line.split(' ').map(String::from).collect())
    }

    #[test]
    fn flags_are_read_and_removed_in_both_spellings() {
        let given = flags("kubelet --kubeconfig /a --rotate-certificates -v 2 --kubeconfig=/b --config /c");
        assert_eq!(
            (given.all("kubeconfig"), given.last("config"), given.last("v")),
            (vec!["/a", "/b"], Some("/c"), None)
        );
        assert_eq!(given.without(&["kubeconfig", "rotate-certificates"]), flags("kubelet -v 2 --config /c"));
    }

    #[test]
    fn a_word_stays_text_in_a_unit_file() {
        let words = ["--a=b", "5% \"c\" $HOME\\\nUser=x", ";", ""].map(String::from);
        assert_eq!(Flags(words.into()).exec_start(), r#"--a=b "5%% \"c\" $$HOME\\\nUser=x" ";" """#);
    }
}
