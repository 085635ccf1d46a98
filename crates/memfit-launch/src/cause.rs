//! Why a job failed, as far as its error tells, and what the user can do next.

use std::sync::LazyLock;

use memfit_protocol::{Caveat, Crash, Elsewhere, caveat};
use regex::Regex;

/// No other size mends these.
const ERRORS_OF_ANY_SIZE: &[&str] =
    &["ImportError", "NotFoundError", "SyntaxError", "NameError", "AttributeError", "TypeError", "OSError"];

/// What Python and data sets say of files that are not there, in lower case.
const NO_DATA: &[&str] = &[
    "filenotfounderror",
    "no such file or directory",
    "dataset not found",
    "does not exist",
    "doesn't exist",
    "not a valid directory",
    "not present in the root directory",
    "num_samples=0",
    "os.path.exists(",
    "os.path.isdir(",
];

static MODULE: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"No module named '([\w.]+)'").ok());
static CHANGED_INTERFACE: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"unexpected keyword argument|module '[\w.]+' has no attribute").ok());
static WEIGHTS: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"\.(pth|ckpt|safetensors)\b").ok());

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// With the next step.
    Job(String),
    /// The job would run on a card. The code and the message are those of memfit's own failure.
    DryRun(&'static str, String),
}

/// What is known of a failed run.
pub(crate) struct Evidence<'a> {
    pub output: &'a str,
    pub crash: &'a Crash,
    pub caveats: &'a [Caveat],
    pub elsewhere: &'a Elsewhere,
    /// How the protection or `--no-weights` may have caused it.
    pub of_protection: Option<String>,
}

/// The line that raised the last exception, and all that follows it.
pub(crate) fn last_exception(output: &str) -> &str {
    output
        .rfind("  File \"")
        .and_then(|start| output[start..].split_once('\n'))
        .map_or(output, |(_, rest)| rest)
}

pub(crate) fn is_of_any_size(error: &str) -> bool {
    ERRORS_OF_ANY_SIZE.iter().any(|name| error.contains(name))
}

/// Whether the error speaks of the batch, as a job's own check and a batch norm's do.
pub(crate) fn is_about_the_batch(output: &str) -> bool {
    let error = last_exception(output).to_lowercase();
    ["batch", "more than 1 value"].iter().any(|words| error.contains(words))
        && !is_of_any_size(last_exception(output))
}

impl Evidence<'_> {
    pub fn error(&self) -> String {
        format!("{}\n{}", last_exception(self.output), self.crash.error)
    }

    pub fn cause(self) -> Option<Cause> {
        let error = self.error();
        self.in_dry_run(&error).or_else(|| self.next_step(&error).map(Cause::Job))
    }

    fn caveat(&self, code: &str) -> Option<&Caveat> {
        self.caveats.iter().find(|caveat| caveat.code == code)
    }

    fn in_dry_run(&self, error: &str) -> Option<Cause> {
        let mentions = |words: &[&str]| words.iter().any(|it| error.to_lowercase().contains(it));
        if self.caveat(caveat::OWN_CUDA_RUNTIME).is_some() && mentions(&["cuda", "not supported"]) {
            let message = "memfit cannot run this job: a library in it carries its own CUDA runtime, as CuPy does, \
                and that starts only on NVIDIA's driver. Ask about the job without that library, or measure it on a \
                card with `memfit run`";
            return Some(Cause::DryRun(caveat::OWN_CUDA_RUNTIME, message.to_owned()));
        }
        if let Some(place) = &self.crash.guess_at {
            let message = format!(
                "the job stopped on a value that a dry run only guesses, and would probably run on a card. It read \
                 that value at {place}; turn that step off for the question, and please report it"
            );
            return Some(Cause::DryRun("guessed-value", message));
        }
        let stood_in = self.elsewhere.packages.iter().find(|package| package.is_named_in(error));
        let is_lack = mentions(&["importerror", "modulenotfounderror", "has no attribute", "stand-in"]);
        stood_in.filter(|_| is_lack && self.caveat(caveat::STOOD_IN).is_some()).map(|package| {
            let message = format!(
                "the job uses a part of {} that memfit's stand-in lacks; install the real package, which needs no card",
                package.name()
            );
            Cause::DryRun("stand-in-incomplete", message)
        })
    }

    fn next_step(&self, error: &str) -> Option<String> {
        let lower_case = error.to_lowercase();
        let has_samples = self.elsewhere.samples.is_some();
        if let Some(hint) = &self.of_protection {
            let is_for_pictures = self.output.contains("torchvision/datasets/") && !has_samples;
            let first = "its data set is not here, and --samples N makes up that many pictures; otherwise, ";
            return Some(format!("{}{hint}", if is_for_pictures { first } else { "" }));
        }
        if let Some(found) = MODULE.as_ref()?.captures(error) {
            return Some(format!(
                "its Python cannot import {}; install that in the job's environment",
                &found[1]
            ));
        }
        let step = if error.contains("ImportError") {
            "an import failed, so check that its packages have the versions that the project asks for"
        } else if CHANGED_INTERFACE.as_ref()?.is_match(error) {
            "it uses what a library does not have, so check that its packages have the versions that the project asks for"
        } else if error.contains("dispatched on the CPU or the disk") {
            "its quantised weights do not fit the card, and cannot be offloaded; name a larger card"
        } else if error.contains("cannot open shared object file") {
            "a system library that it needs is not here; install that"
        } else if error.contains("can't open file") {
            "Python did not find the script; check its path"
        } else if self.caveat(caveat::EXTENSION_NOT_BUILT).is_some() && self.output.contains("cpp_extension")
        {
            "it builds a CUDA extension, which takes the CUDA toolkit and ninja, but no card; install them here"
        } else if NO_DATA.iter().any(|words| lower_case.contains(words)) {
            match (WEIGHTS.as_ref()?.is_match(error), has_samples) {
                (true, _) => {
                    "a checkpoint is not here; memory does not depend on its values, so ask without it"
                }
                (_, true) => {
                    "a file is not here, and memfit cannot make it up; if it is data, put a few samples there"
                }
                _ => {
                    "a file is not here. If the data is on another machine, give its size with --samples N: a few \
                     samples then stand for it, and an image folder or a set of torchvision's needs none"
                }
            }
        } else if self.crash.has_empty_loader && !has_samples {
            "one of its loaders has too few samples for a batch; --samples N lets them stand for N"
        } else if error.contains("EOFError") && error.contains("input(") {
            "it waits for typed input, which a trial does not get; pass the answer as an argument"
        } else {
            return None;
        };
        Some(step.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use memfit_protocol::Package;

    use super::*;

    fn traceback(error: &str) -> String {
        format!(
            "Traceback (most recent call last):\n  File \"/batch/apex/train.py\", line 3\n    f()\n{error}"
        )
    }

    fn cause(error: &str, caveats: &[Caveat], elsewhere: &Elsewhere) -> Option<Cause> {
        Evidence {
            output: &traceback(error),
            crash: &Crash::default(),
            caveats,
            elsewhere,
            of_protection: None,
        }
        .cause()
    }

    #[test]
    fn the_next_step_follows_from_the_exception() {
        for (error, words) in [
            ("ModuleNotFoundError: No module named 'cv2'", "cannot import cv2"),
            ("ImportError: cannot import name 'AdamW'", "versions"),
            ("TypeError: Cosine.__init__() got an unexpected keyword argument 't_mul'", "versions"),
            ("AttributeError: module 'numpy' has no attribute 'float'", "versions"),
            ("FileNotFoundError: [Errno 2] No such file or directory: '/data/train'", "--samples N"),
            (
                "OSError: libmpi.so: cannot open shared object file: No such file or directory",
                "system library",
            ),
            ("RuntimeError: Dataset not found or corrupted.", "--samples N"),
            ("FileNotFoundError: [Errno 2] No such file or directory: 'vit.pth'", "checkpoint"),
        ] {
            let found = cause(error, &[], &Elsewhere::default());
            assert!(matches!(&found, Some(Cause::Job(step)) if step.contains(words)), "{error}: {found:?}");
        }
        assert_eq!(cause("ZeroDivisionError: division by zero", &[], &Elsewhere::default()), None);
    }

    #[test]
    fn a_files_path_says_nothing_of_the_error() {
        let output = traceback("ZeroDivisionError: division by zero");
        assert!(!is_about_the_batch(&output) && !Package::Apex.is_named_in(last_exception(&output)));
        assert!(is_about_the_batch(&traceback("AssertionError: the batch is too small")));
    }

    #[test]
    fn what_only_a_dry_run_lacks_is_not_the_jobs_fault() {
        let with = Elsewhere { packages: [Package::FlashAttn].into(), ..Elsewhere::default() };
        let error = "ModuleNotFoundError: No module named 'flash_attn.models'";
        assert!(matches!(cause(error, &[caveat::stood_in("flash-attn")], &with), Some(Cause::DryRun(..))));
        let caveats = [caveat::own_cuda_runtime("cupy")];
        assert!(matches!(cause("CUDARuntimeError: 801", &caveats, &with), Some(Cause::DryRun(..))));
        assert_eq!(cause("KeyError: 'lr'", &caveats, &with), None);
    }
}
