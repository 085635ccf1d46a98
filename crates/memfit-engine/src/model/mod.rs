//! Will this model fit my card? Each task is a script of memfit's, put to `fit` as any user's would be.

mod elsewhere;
mod scripts;

use std::ffi::OsString;
use std::path::Path;
use std::time::Instant;

use memfit_launch::{Extent, Steps, Values};
use memfit_protocol::{Judgement, SEARCHED, Verdict, caveat, judge};
use serde::Serialize;

use crate::card::{CardChoice, ChosenCard};
use crate::failure::{Failure, Fault, Known};
use crate::fit::{self, CardRow, Overall, Report, VariantRow};
use crate::job::Job;
use crate::progress::Progress;
pub use elsewhere::Elsewhere;
pub use scripts::Task;

/// How a script says that it does not take the model.
const UNSUPPORTED: &str = "Not supported: ";

pub struct Request {
    pub model: String,
    /// In order.
    pub tasks: Vec<Task>,
    pub length: u64,
    pub fraction: Option<f64>,
    pub python: OsString,
}

/// Field names are keys of the JSON contract.
#[derive(Debug, Serialize)]
pub struct ModelReport {
    #[serde(flatten)]
    pub overall: Overall,
    pub model: String,
    pub length: u64,
    pub gpu: String,
    pub gpu_count: u32,
    pub variants: Vec<ModelRow>,
}

#[derive(Debug, Serialize)]
pub struct ModelRow {
    #[serde(flatten)]
    pub row: VariantRow,
    #[serde(skip)]
    pub task: Task,
    pub settings: &'static str,
    /// If it does not fit: what a batch of 1 has fitted.
    pub fits_on: Option<Elsewhere>,
}

struct Asking<'a> {
    /// It has all but the command.
    job: &'a Job,
    request: &'a Request,
    card: ChosenCard,
    folder: &'a Path,
    progress: &'a dyn Progress,
}

pub fn ask(job: &Job, request: &Request, progress: &dyn Progress) -> Result<Report, Failure> {
    job.started.get_or_init(Instant::now);
    let no_scratch = |error| {
        Failure::new(
            Fault::NoAnswer,
            "no-scratch",
            format!("memfit could not write its scripts ({error}); check TMPDIR"),
        )
    };
    let folder = tempfile::Builder::new().prefix("memfit-model-").tempdir().map_err(no_scratch)?;
    for task in &request.tasks {
        let script = task.script(&request.model, request.length);
        std::fs::write(folder.path().join(task.file_name()), script).map_err(no_scratch)?;
    }
    let asking = Asking { job, request, card: job.card.choose(None)?, folder: folder.path(), progress };
    let mut rows = Vec::new();
    match asking.fill(&mut rows) {
        Ok(()) => Ok(asking.report(rows)),
        Err(failure) if rows.is_empty() => Err(Failure { known: None, ..failure }),
        Err(failure) => Err(failure.knowing(Known::Fit(asking.report(rows)))),
    }
}

impl Asking<'_> {
    fn fill(&self, rows: &mut Vec<ModelRow>) -> Result<(), Failure> {
        let mut first_failure = None;
        // The tasks of one script share its imports.
        for tasks in self.request.tasks.chunk_by(|one, other| one.file_name() == other.file_name()) {
            let mut add = |answers: Vec<CardRow>| rows.extend(tasks.iter().zip(answers).map(row_of));
            match self.fit(tasks, &self.job.card, self.card.devices, &format!("{{{SEARCHED}}}")) {
                Ok(answers) => add(answers),
                Err(failure) if failure.fault == Fault::JobFailed => {
                    let failure = self.refusal(failure)?;
                    add(tasks.iter().map(|_| CardRow::failed(&self.card, &failure)).collect());
                    first_failure.get_or_insert(failure);
                }
                Err(mut failure) => {
                    if let Some(Known::Fit(report)) = failure.known.take().map(|known| *known) {
                        add(answers_of(report));
                    }
                    return Err(failure);
                }
            }
        }
        if let Some(failure) =
            first_failure.filter(|_| rows.iter().all(|it| it.row.answer.answered().is_none()))
        {
            return Err(failure);
        }
        for row in rows {
            if let Some(answer) = row.row.answer.answered().filter(|it| !it.judgement.fits) {
                row.fits_on = self.elsewhere(row.task, answer)?;
            }
        }
        Ok(())
    }

    fn fit(
        &self,
        tasks: &[Task],
        card: &CardChoice,
        count: u32,
        batch: &str,
    ) -> Result<Vec<CardRow>, Failure> {
        let trains = tasks[0] != Task::Generate;
        let mut command = vec![self.request.python.clone()];
        if trains && count > 1 {
            command.extend(launcher(count).into_iter().map(OsString::from));
        }
        command.extend([self.folder.join(tasks[0].file_name()).into(), "--batch-size".into(), batch.into()]);
        command.extend(["--task".into(), "{task}".into()]);
        let card = CardChoice { gpu_count: (!trains).then_some(count), ..card.clone() };
        let request = fit::Request {
            fraction: self.request.fraction,
            extent: Extent { steps: Steps::Auto, effort: 1.0 },
            min: None,
            max: None,
            multiple_of: None,
            vary: vec![("task".to_owned(), tasks.iter().map(|task| task.name().to_owned()).collect())],
            confirm: false,
            advise: false,
            explain: false,
        };
        fit::fit(&Job { command, card, ..self.job.clone() }, &request, self.progress).map(answers_of)
    }

    /// `Err` if no other task would fare better.
    fn refusal(&self, failure: Failure) -> Result<Failure, Failure> {
        let (model, output) = (&self.request.model, failure.error.output.as_deref().unwrap_or_default());
        let last_line = output.lines().last().unwrap_or_default();
        let lacks = ["torch", "transformers", "peft"]
            .into_iter()
            .find(|it| last_line.contains(&format!("No module named '{it}'")));
        if let Some(package) = lacks {
            let message = format!(
                "memfit model needs {package}, which {} lacks; install memfit with its extra `model`, as in \
                 `uv tool install '.[model]'`, or name another Python with --python",
                self.request.python.display()
            );
            return Err(Failure::bad_input("missing-package", message));
        }
        let reason = match last_line.strip_prefix(UNSUPPORTED) {
            Some(reason) if reason.contains("--length") => {
                return Err(Failure::usage(reason.trim_end_matches('.')));
            }
            Some(reason) => reason,
            None if output.contains("Unrecognized model in") => "it has no config of Transformers'.",
            None if output.contains("AutoConfig.from_pretrained(") => return Err(failure),
            None => return Ok(failure),
        };
        let message = format!(
            "memfit model cannot take {model}: {reason} It takes causal language models, mixtures of experts and \
             vision-language models. For any other, give your script to `memfit fit --no-weights`"
        );
        Err(Failure::bad_input("unsupported-model", message))
    }

    fn report(&self, variants: Vec<ModelRow>) -> Report {
        let answers = variants.iter().filter_map(|it| it.row.answer.answered());
        let is_cut_short = variants.len() < self.request.tasks.len();
        let doubt = Vec::from_iter(is_cut_short.then(caveat::cut_short));
        let judgement = Judgement::of_best(answers.clone().map(|it| &it.judgement));
        let caveats = answers.clone().flat_map(|it| it.report.caveats.clone()).chain(doubt.clone());
        let overall = Overall {
            judgement: judgement.with_doubts_of(&judge(Verdict::Fits, None, &doubt)),
            coverage: answers.clone().next().map(|it| it.report.coverage).unwrap_or_default(),
            caveats: caveat::merge(caveats),
        };
        let Request { model, length, .. } = self.request;
        let (model, gpu, gpu_count) = (model.clone(), self.card.card.name.clone(), self.card.devices);
        Report::Model(ModelReport { overall, model, length: *length, gpu, gpu_count, variants })
    }
}

/// More cards than a node has are on several.
fn launcher(count: u32) -> Vec<String> {
    let per_node = (1..=8).rfind(|it| count.is_multiple_of(*it)).unwrap_or(1);
    let words = format!("-m torch.distributed.run --nnodes {} --nproc-per-node {per_node}", count / per_node);
    words.split(' ').map(str::to_owned).collect()
}

fn answers_of(report: Report) -> Vec<CardRow> {
    match report {
        Report::Variants(table) => table.variants.into_iter().map(|row| row.answer).collect(),
        _ => Vec::new(),
    }
}

fn row_of((&task, answer): (&Task, CardRow)) -> ModelRow {
    let values = Values::from([("task".to_owned(), task.name().to_owned())]);
    ModelRow { row: VariantRow { values, answer }, task, settings: task.settings(), fits_on: None }
}
