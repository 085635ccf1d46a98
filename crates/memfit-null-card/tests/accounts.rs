//! The card's accounts as one process sees them. `tests/test_null_gpu.py` covers several processes.

use memfit_null_card::{CardSpec, NullCard, Observations};
use memfit_protocol::Caveat;

fn spec() -> CardSpec {
    CardSpec {
        name: "Test card".into(),
        capability: (8, 9),
        multiprocessors: 4,
        total_bytes: 1000,
        held_bytes: 100,
        workspace_bytes: Some(7),
        devices: 2,
        overcommit: false,
        charges_nccl: true,
    }
}

/// The launcher's view and a job's.
fn views(spec: &CardSpec) -> (tempfile::TempDir, NullCard, NullCard) {
    let folder = tempfile::tempdir().unwrap();
    let launcher = NullCard::create(folder.path(), spec).unwrap();
    let job = NullCard::open(folder.path()).unwrap();
    (folder, launcher, job)
}

#[test]
fn each_device_holds_its_total_less_what_is_held() {
    let (_folder, launcher, job) = views(&spec());
    assert_eq!(job.spec(), spec());
    assert!(job.charge(0, 900).unwrap());
    assert!(!job.charge(0, 1).unwrap());
    assert!(!job.charge(0, u64::MAX).unwrap());
    assert!(job.charge(1, 50).unwrap());
    job.refund(0, 300);
    assert_eq!([job.free_bytes(0), job.free_bytes(1)], [300, 850]);
    let seen = launcher.observe().unwrap();
    assert_eq!((seen.used_cuda, seen.peak_bytes, seen.refusals), (true, vec![900, 50], 2));
}

#[test]
fn an_overcommitted_card_keeps_its_total_and_has_nothing_free() {
    let (_folder, launcher, job) = views(&CardSpec { overcommit: true, ..spec() });
    assert!(job.charge(0, 5000).unwrap());
    assert_eq!((job.spec().total_bytes, job.free_bytes(0)), (1000, 0));
    assert_eq!(launcher.observe().unwrap().peak_bytes, [5000, 0]);
}

#[test]
fn notes_come_back_once_each() {
    let (_folder, launcher, job) = views(&spec());
    for _ in 0..2 {
        job.note_missing_function("cuArrayCreate").unwrap();
        job.note_guess(&Caveat::of_code("code", "two\nlines")).unwrap();
    }
    let seen = launcher.observe().unwrap();
    assert_eq!(seen.missing_functions, ["cuArrayCreate"]);
    assert_eq!(seen.guesses, [Caveat::of_code("code", "two lines")]);
}

#[test]
fn a_reset_forgets_everything_and_shuts_out_stragglers() {
    let (_folder, launcher, job) = views(&spec());
    assert!(job.charge(0, 500).unwrap());
    job.note_missing_function("cuArrayCreate").unwrap();
    let next = CardSpec { name: "T4".into(), devices: 1, ..spec() };
    launcher.reset(&next).unwrap();
    assert_eq!((job.spec(), job.free_bytes(0)), (next, 900));
    assert!(!job.charge(0, 1).unwrap());
    assert_eq!(launcher.observe().unwrap(), Observations { peak_bytes: vec![0], ..Observations::default() });
}

#[test]
fn bad_specs_and_damaged_files_are_errors() {
    let folder = tempfile::tempdir().unwrap();
    assert!(NullCard::create(folder.path(), &CardSpec { devices: 0, ..spec() }).is_err());
    assert!(NullCard::open(folder.path()).is_err());
    std::fs::write(folder.path().join("card"), "short").unwrap();
    assert!(NullCard::open(folder.path()).is_err());
}
