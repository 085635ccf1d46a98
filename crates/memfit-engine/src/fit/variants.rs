//! The same question for each value of `--vary`, in one table.

use memfit_launch::Values;

use super::cards::Table;
use super::fitting::Fitting;
use super::question::{Question, Request};
use super::report::{Report, VariantRow, VariantsReport};
use super::side_by_side::side_by_side;
use crate::failure::Failure;
use crate::job::{Attempt, Job};
use crate::progress::Progress;

const MOST_VARIANTS: usize = 64;

#[derive(Default)]
struct Rows {
    table: Table,
    values: Vec<Values>,
}

pub fn compare(job: &Job, request: &Request, progress: &dyn Progress) -> Result<Report, Failure> {
    let variants = every_variant(job, request)?;
    let mut rows = Rows::default();
    // Variants of one process share a session, and so its warm parents.
    let shared = job.attempt_once(progress, |attempt| {
        if let Some((name, _)) = request.vary.iter().find(|(name, _)| attempt.command.uses(name) == 0) {
            return Err(Failure::usage(format!(
                "--vary {name} needs {{{name}}} in the command or in --set; add it"
            )));
        }
        rows.add(attempt, request, &variants)
    });
    match shared {
        Err(failure) if failure.surprise.is_none() => return Err(failure),
        _ => {}
    }
    // Each may have another number of ranks.
    for variant in &variants[rows.values.len()..] {
        if rows.table.ended_by.is_none() {
            job.attempt(progress, |attempt| {
                attempt.command = attempt.command.with(variant);
                rows.add(attempt, request, std::slice::from_ref(variant))
            })?;
        }
    }
    rows.table.finish(|answers| {
        let variants =
            rows.values.into_iter().zip(answers.cards).map(|(values, answer)| VariantRow { values, answer });
        Report::Variants(VariantsReport { overall: answers.overall, variants: variants.collect() })
    })
}

impl Rows {
    fn add(&mut self, attempt: &mut Attempt, request: &Request, variants: &[Values]) -> Result<(), Failure> {
        let question = Question::new(request, attempt)?;
        let card = attempt.choose(&attempt.job.card)?;
        let trials = super::trials(attempt, &question, &card)?;
        let each = variants.iter().map(|values| Ok((trials.variant(values.clone())?, values)));
        let results = side_by_side(each.collect::<Result<_, Failure>>()?, |trials, values| {
            let words: Vec<String> = values.iter().map(|(name, value)| format!("{name}={value}")).collect();
            let context = words.join(", ") + ": ";
            let answer = Fitting::new(trials, &card, &question, &context)?.answer_question()?;
            question.progress.answered(&context, &answer.report.clone().into());
            Ok(answer)
        });
        for (values, result) in variants.iter().zip(results) {
            self.values.extend(self.table.add(attempt, &card, result)?.then(|| values.clone()));
        }
        Ok(())
    }
}

/// The last name's values change fastest.
fn every_variant(job: &Job, request: &Request) -> Result<Vec<Values>, Failure> {
    let mut variants = vec![Values::new()];
    for (name, values) in &request.vary {
        if *name == job.searched() {
            return Err(Failure::usage(format!(
                "{{{name}}} is searched; vary another name, or give --search"
            )));
        }
        if variants[0].contains_key(name) {
            return Err(Failure::usage(format!("--vary {name} is given twice; list its values once")));
        }
        if variants.len() * values.len() > MOST_VARIANTS {
            return Err(Failure::usage(format!(
                "--vary makes more than {MOST_VARIANTS} variants; give fewer values"
            )));
        }
        let with = |variant: &Values, value: &String| {
            variant.clone().into_iter().chain([(name.clone(), value.clone())]).collect()
        };
        variants =
            variants.iter().flat_map(|variant| values.iter().map(|value| with(variant, value))).collect();
    }
    Ok(variants)
}
