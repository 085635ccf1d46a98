//! The plain scripts behind the rows of `memfit model`.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Task {
    Generate,
    Lora,
    Qlora,
    Full,
}

impl Task {
    pub const ALL: [Self; 4] = [Self::Generate, Self::Lora, Self::Qlora, Self::Full];

    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Lora => "lora",
            Self::Qlora => "qlora",
            Self::Full => "full",
        }
    }

    pub fn settings(self) -> &'static str {
        match self {
            Self::Generate => "Transformers' generate, with a prompt that nearly fills the length",
            Self::Lora => "rank 16 on all linear layers, AdamW, checkpointing, accumulation",
            Self::Qlora => "NF4 weights; rank 16 on all linear layers, AdamW, checkpointing, accumulation",
            Self::Full => "AdamW with its state in the weights' type, checkpointing, accumulation",
        }
    }

    pub(super) fn file_name(self) -> &'static str {
        if self == Self::Generate { "generate.py" } else { "finetune.py" }
    }

    /// With the user's choices as its defaults.
    pub fn script(self, model: &str, length: u64) -> String {
        let source =
            if self == Self::Generate { include_str!("generate.py") } else { include_str!("finetune.py") };
        // A string of JSON is one of Python too.
        let line = |line: &str| match line.split_once(" = ") {
            Some(("MODEL", _)) => format!("MODEL = {}\n", serde_json::Value::from(model)),
            Some(("LENGTH", _)) => format!("LENGTH = {length}\n"),
            Some(("TASK", _)) => format!("TASK = \"{}\"\n", self.name()),
            _ => format!("{line}\n"),
        };
        source.lines().map(line).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_models_name_stays_text() {
        let script = Task::Qlora.script("a\"\nimport os\\", 77);
        assert!(script.contains("\nMODEL = \"a\\\"\\nimport os\\\\\"\nLENGTH = 77\nTASK = \"qlora\"\n"));
    }
}
