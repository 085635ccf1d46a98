//! The reports of `explain`: what they say, how large they get, and that names stay text.

use memfit_analysis::explain::{
    Categories, CategoryChange, Change, Comparison, DeviceComparison, DeviceExplanation, Explanation,
    Finding, LineChange, LineShare, ModuleShare, Moment, Pin, Point, Replay, Timeline,
};
use memfit_device::{GIB, MIB};
use memfit_report::explain::{Against, LogReport, PAGE_MARKER, Report, top};
use memfit_trace::{Card, Category, Caveat, Coverage, Device, Peaks, Phase};
use serde_json::{Value, json};

/// A job that does not fit, with `name` wherever a file could put one.
fn explanation(name: &str) -> Explanation {
    let categories = Categories([GIB, GIB, 2 * GIB, 4 * GIB, 0, 0, 0]);
    let (text, line) = (Some(name.to_owned()), Some(12));
    let point = |event| Point { event, categories, reserved_bytes: 9 * GIB };
    let device = DeviceExplanation {
        peaks: Peaks {
            peak_requested_bytes: 8 * GIB,
            peak_allocated_bytes: 8 * GIB,
            peak_reserved_bytes: 9 * GIB,
        },
        categories,
        inferred_categories: vec![Category::Activations],
        cache_bytes: GIB,
        overhead_bytes: 512 * MIB,
        total_bytes: 9 * GIB + 512 * MIB,
        fits: Some(false),
        has_history: true,
        peak: Moment { event: 1, step: Some(2), phase: text.clone(), file: text.clone(), line },
        by_module: vec![ModuleShare { module: text.clone(), bytes: 8 * GIB, categories }],
        by_line: vec![LineShare {
            file: text.clone(),
            line,
            function: text.clone(),
            bytes: 8 * GIB,
            allocations: 4,
            categories,
        }],
        replay: Some(Replay {
            exact: true,
            default_bytes: 9 * GIB,
            expandable_bytes: 8 * GIB,
            ..Replay::default()
        }),
        timeline: Timeline {
            points: vec![point(0), point(1)],
            steps: vec![1],
            phases: vec![Phase { event: 0, name: name.to_owned() }],
        },
        ..DeviceExplanation::default()
    };
    let finding = Finding {
        bytes: GIB,
        peak_saving_bytes: GIB,
        holder: text.clone(),
        file: text.clone(),
        line,
        message: format!("`{name}` is not read again."),
        fix: format!("Delete {name}."),
        pins: vec![Pin { file: text.clone(), line, allocations: 1, bytes: MIB, pinned_bytes: GIB }],
        ..Finding::default()
    };
    Explanation {
        host: None,
        host_memory_bytes: None,
        host_peak_bytes: None,
        peak_at: None,
        command: vec![name.to_owned(); 2],
        framework: text,
        card: Some(Card { name: name.to_owned(), total_bytes: 8 * GIB, overhead_bytes: 512 * MIB }),
        coverage: Some(Coverage {
            optimizer_steps: 3,
            saw_evaluation: true,
            completed: true,
            whole_run: true,
            ..Coverage::default()
        }),
        devices: vec![device],
        findings: vec![finding],
        notes: vec![format!("{name} was freed early.")],
        caveats: vec![Caveat::of_code("no-card", name)],
    }
}

fn comparison(explanation: &Explanation) -> Comparison {
    let change = Change::new(7 * GIB, 8 * GIB);
    let file = explanation.findings[0].file.clone();
    let device = DeviceComparison {
        peak_requested: change,
        categories: vec![CategoryChange { category: Category::Other, change }],
        lines: vec![LineChange { function: file.clone(), file, line: Some(3), change }],
        ..DeviceComparison::default()
    };
    Comparison {
        devices: vec![device],
        new_findings: explanation.findings.clone(),
        resolved_findings: vec![],
    }
}

fn report(explanation: &Explanation) -> Report<'_> {
    Report { source: "", explanation, against: None }
}

#[test]
fn the_text_leads_with_the_answer_and_adds_up() {
    let expected = "\
Does not fit on x: the peak is 9.50 GiB, and the card has 8.00 GiB.
The largest part is activations, at 50% of the tensors. One change lowers the peak by 1.00 GiB.

Findings:
  1. Unused tensors: x at x:12, 1.00 GiB on GPU 0
     `x` is not read again.
     - 1.00 GiB pinned by 1.0 MiB in 1 allocation from x:12
     Fix (lowers the peak by 1.00 GiB): Delete x.

Note: x was freed early.

On GPU 0 at the peak (step 2, x, x:12):
  Parameters          1.00 GiB  12% #           By line
  Gradients           1.00 GiB  12% #               8.00 GiB  x:12
  Optimizer state     2.00 GiB  25% ###         By module
  Activations*        4.00 GiB  50% #####           8.00 GiB  x
  = Tensors           8.00 GiB
  + Cache             1.00 GiB
  + Context          512.0 MiB
  = Total             9.50 GiB
  * inferred from stacks and lifetimes, not recorded

  Replay  expandable_segments would save 1.00 GiB (11%).
  Seen    the whole job: 3 optimizer steps and evaluation

What this could not see:
  - x
";
    assert_eq!(report(&explanation("x")).text(), expected);
}

#[test]
fn host_ram_stands_apart_from_the_gpu() {
    let mut explanation = explanation("x");
    let host =
        DeviceExplanation { device: Device::Host, total_bytes: 64 * GIB, ..DeviceExplanation::default() };
    explanation.devices.insert(0, host);
    explanation.findings[0] = Finding { device: Device::Host, bytes: GIB, ..Finding::default() };
    let text = report(&explanation).text();
    assert!(text.starts_with("Does not fit on x: the peak is 9.50 GiB"), "{text}");
    assert!(text.contains("1.00 GiB in host RAM") && text.contains("frees RAM only"), "{text}");
    assert!(text.contains("64.00 GiB in all"), "{text}");
}

#[test]
fn growth_is_told_beside_the_verdict() {
    let mut explanation = explanation("x");
    explanation.findings[0].full_at_step = Some(40);
    let text = report(&explanation).text();
    assert!(text.lines().nth(1).unwrap().contains("would fill the card at about step 40"), "{text}");
    explanation.findings[0].device = Device::Host;
    assert!(report(&explanation).text().contains("would fill RAM at about step 40"));
}

#[test]
fn names_stay_text() {
    let name = "</script><img src=x>\"\nFORGED\r\x1b[2J\u{202e}";
    let explanation = explanation(name);
    let comparison = comparison(&explanation);
    let against = Against { source: name, comparison: &comparison };
    let compared = Report { source: name, explanation: &explanation, against: Some(against) };
    for text in [report(&explanation).text(), compared.text(), top(&explanation)] {
        assert!(!text.contains(['\r', '\x1b', '\u{202e}']) && !text.contains("\nFORGED"), "{text}");
    }
    for page in [report(&explanation).html(), compared.html()] {
        assert!(page[..512].contains(PAGE_MARKER));
        assert_eq!((page.matches("</script>").count(), page.matches("<img").count()), (1, 0));
    }
}

#[test]
fn reports_stay_small_whatever_the_trace_holds() {
    let mut explanation = explanation(&"long/name".repeat(10));
    let mut device = explanation.devices[0].clone();
    let categories = Categories([99 * GIB; 7]);
    device.timeline.points =
        (0..8000).map(|event| Point { event, categories, reserved_bytes: 999 * GIB }).collect();
    device.timeline.steps = (0..8000).collect();
    device.timeline.phases = vec![device.timeline.phases[0].clone(); 8000];
    device.by_line = vec![device.by_line[0].clone(); 100];
    device.by_module = vec![device.by_module[0].clone(); 100];
    explanation.findings = vec![explanation.findings[0].clone(); 500];
    for count in [1, 2, 40] {
        explanation.devices = (0..count)
            .map(|index| DeviceExplanation { device: Device::Cuda(index), ..device.clone() })
            .collect();
        assert!(report(&explanation).html().len() < 5_000_000);
        assert!(report(&explanation).text().contains("and 496 more"));
    }
}

#[test]
fn long_findings_are_shortened_to_fit_the_screen() {
    for (words, in_full) in [(1, 3), (100, 2), (300, 1)] {
        let mut explanation = explanation("x");
        let finding = Finding { message: "wordy ".repeat(words), ..explanation.findings[0].clone() };
        explanation.findings = vec![finding; 3];
        let text = report(&explanation).text();
        assert!(text.lines().count() <= 50 && text.contains("  3. "), "{text}");
        assert_eq!(text.matches("Fix (").count(), in_full, "{text}");
    }
}

#[test]
fn json_has_the_contract_and_no_timeline() {
    let explanation = explanation("x");
    let comparison = comparison(&explanation);
    let compared =
        Report { against: Some(Against { source: "a", comparison: &comparison }), ..report(&explanation) };
    let answer: Value = serde_json::from_str(&compared.json()).unwrap();
    assert_eq!((&answer["schema"], &answer["caveats"][0]["code"]), (&json!(1), &json!("no-card")));
    assert_eq!(answer["devices"][0]["categories"]["optimizer"], 2 * GIB);
    assert_eq!(answer["findings"][0]["kind"], "unused-tensors");
    assert_eq!(answer["comparison"]["devices"][0]["peak_requested"]["change_bytes"], GIB);
    assert!(!compared.json().contains("timeline"));
    assert!(
        compared
            .text()
            .starts_with("The peak of tensors on GPU 0 rose by 1.00 GiB, from 7.00 GiB to 8.00 GiB.")
    );
}

#[test]
fn an_empty_trace_and_a_log_have_reports() {
    assert_eq!(report(&Explanation::default()).text(), "No memory was allocated.\n");
    let log = "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 8.00 GiB total capacity; 7.00 GiB already \
               allocated; 0 bytes free; 7.00 GiB reserved in total by PyTorch)\n";
    let diagnosis = memfit_error_log::diagnose(log.repeat(2).as_bytes()).unwrap();
    let report = LogReport { source: "job.log", diagnosis: &diagnosis };
    assert!(report.text().starts_with("The job's own tensors fill the memory. (cause: live-tensors)"));
    assert!(report.text().contains("7.00 GiB in tensors + 2.00 GiB requested = 9.00 GiB"));
    let answer: Value = serde_json::from_str(&report.json()).unwrap();
    assert_eq!(answer["out_of_memory"]["total_bytes"], 8 * GIB);
    assert_eq!(answer["caveats"][0]["code"], "several-messages");
}
