//! The same question for each value of `--vary`, in one table.

use memfit_launch::Values;

use super::cards::Table;
use super::fitting::Fitting;
use super::question::{Question, Request};
use super::report::{VariantRow, VariantsReport};
use crate::failure::Failure;
use crate::job::{Attempt, Job, Progress};

const MOST_VARIANTS: usize = 64;

pub fn compare(job: &Job, request: &Request, progress: &dyn Progress) -> Result<VariantsReport, Failure> {
    let variants = every_variant(job, request)?;
    let mut table = Table::default();
    // Variants of one process share a session, and so its warm parent.
    let shared = job.attempt_once(progress, |attempt| {
        if let Some((name, _)) = request.vary.iter().find(|(name, _)| attempt.command.uses(name) == 0) {
            return Err(Failure::usage(format!(
                "--vary {name} needs {{{name}}} in the command or in --set; add it"
            )));
        }
        answer(attempt, request, &variants, &mut table)
    });
    match shared {
        Err(failure) if failure.surprise.is_none() => return Err(failure),
        _ => {}
    }
    // Each may have another number of ranks.
    for variant in &variants[table.rows.len()..] {
        job.attempt(progress, |attempt| {
            attempt.command = attempt.command.with(variant);
            answer(attempt, request, std::slice::from_ref(variant), &mut table)
        })?;
    }
    let answers = table.finish()?;
    let rows = variants.into_iter().zip(answers.cards).map(|(values, answer)| VariantRow { values, answer });
    Ok(VariantsReport { overall: answers.overall, variants: rows.collect() })
}

fn answer(
    attempt: &mut Attempt,
    request: &Request,
    variants: &[Values],
    table: &mut Table,
) -> Result<(), Failure> {
    let question = Question::new(request, attempt)?;
    let card = attempt.choose(&attempt.job.card)?;
    let mut trials = super::trials(attempt, &question, &card)?;
    for variant in variants {
        trials.begin_variant(variant.clone())?;
        let words: Vec<String> = variant.iter().map(|(name, value)| format!("{name}={value}")).collect();
        table.add(
            attempt,
            &card,
            Fitting::new(&mut trials, &card, &question, &(words.join(", ") + ": "))?.answer_question(),
        )?;
    }
    Ok(())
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
