//! Keys that a config takes from others.

use std::fs;

/// The first file is the one that the user names.
fn holders(files: &[(&str, &str)], key: &str, words: &[&str]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().canonicalize().unwrap();
    for (name, text) in files {
        fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
        fs::write(root.join(name), text).unwrap();
    }
    let words: Vec<_> = words.iter().map(|word| (*word).to_owned()).collect();
    let mut found: Vec<_> = (memfit_edit::holders(&root.join(files[0].0), key, &words).into_iter())
        .map(|(file, key)| format!("{}:{key}", file.strip_prefix(&root).unwrap().display()))
        .collect();
    found.sort();
    found
}

const HYDRA: &[(&str, &str)] = &[
    (
        "train.yaml",
        "defaults:\n  - _self_\n  - data: mnist\n  - data@valid: mnist\n  - common\n  - experiment: null\n",
    ),
    ("common.yaml", "seed: 1\n"),
    ("data/mnist.yaml", "\u{feff}defaults:\r\n  - base.yaml\r\nname: mnist\r\n"),
    ("data/base.yaml", "batch: 8\n"),
    ("data/v1.5.yaml", "batch: 4\n"),
    ("experiment/big.yaml", "# @package _global_\ndefaults:\n  - override /data: v1.5\ndata:\n  batch: 64\n"),
];

#[test]
fn hydras_defaults_are_followed_into_their_packages() {
    assert_eq!(holders(HYDRA, "data.batch", &[]), ["data/base.yaml:batch"]);
    assert_eq!(holders(HYDRA, "valid.batch", &[]), ["data/base.yaml:batch"]);
    assert_eq!(holders(HYDRA, "seed", &[]), ["common.yaml:seed"]);
    assert!(holders(HYDRA, "batch", &[]).is_empty());
}

#[test]
fn an_option_that_the_command_chooses_is_changed_too() {
    assert_eq!(
        holders(HYDRA, "data.batch", &["train.py", "experiment=big", "seed=3"]),
        ["data/base.yaml:batch", "data/v1.5.yaml:batch", "experiment/big.yaml:data.batch"]
    );
}

#[test]
fn bases_are_followed_even_in_a_circle() {
    let files = [
        ("det/run.py", "_base_ = [\n    '../base/data.py',  # It's COCO.\n    \"mmdet::other.py\",\n]\n"),
        ("base/data.py", "_base_ = '../det/run.py'\nloader = dict(sampler=dict(batch=2))\n"),
    ];
    assert_eq!(holders(&files, "loader.sampler.batch", &[]), ["base/data.py:loader.sampler.batch"]);
    let files = [("a.yaml", "_BASE_: \"b.yaml\"\n"), ("b.yaml", "SOLVER:\n  IMS_PER_BATCH: 16\n")];
    assert_eq!(holders(&files, "SOLVER.IMS_PER_BATCH", &[]), ["b.yaml:SOLVER.IMS_PER_BATCH"]);
}
