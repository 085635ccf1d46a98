//! Each format, as people save it.

use std::path::Path;

fn set(name: &str, saved: &str, key: &str, value: &str) -> String {
    match memfit_edit::set(Path::new(name), saved.as_bytes(), key, value) {
        Ok(bytes) => String::from_utf8(bytes).unwrap(),
        Err(error) => error.to_string(),
    }
}

/// `‹old›` marks what the key must change, however the file was saved.
fn changes(name: &str, marked: &str, key: &str, new: &str) {
    let (before, rest) = marked.split_once('‹').unwrap();
    let (old, after) = rest.split_once('›').unwrap();
    for (mark, line_end) in [("", "\n"), ("\u{feff}", "\r\n")] {
        let saved = |value| format!("{mark}{before}{value}{after}").replace('\n', line_end);
        assert_eq!(set(name, &saved(old), key, "64").replace("\r\n", "\n"), saved(new).replace("\r\n", "\n"));
    }
}

#[test]
fn yaml() {
    for (marked, new) in [
        ("# größe ✓\neval: {size: 1}\ntrain:\n  size: ‹8›  # note\n", "64"),
        ("---\ntrain: {name: é, size: ‹8›}\n", "64"),
        ("train:\n  size: &size ‹8›\neval: *size\n", "64"),
        ("base: &size 8\ntrain:\n  size: ‹*size›\n", "64"),
        ("train:\n  size:‹›\n  other: 1\n", " 64"),
        ("train:\n  size: ‹~›\n", "64"),
        ("train:\n  size: ‹\"auto\"› # note\n", "64"),
        ("train:\n  size: ‹'it''s # \"'› # 'note'\n", "64"),
        ("train:\n  size: ‹'8'›\n", "\"64\""),
        ("train:\n  size: ‹|\n    8›\n  other: 1\n", "64"),
        ("train:\n  size: ‹!!float 1e-4›\n", "!!float 64"),
        ("train:\n  size: ‹!!str 8›\n", "\"64\""),
        ("train:\n  size: ‹!!python/name:os.system ''›\n", "64"),
        ("train:\n  layers: [1,\n2]\n  note: \"a\nb\"\n  size: ‹8›\n", "64"),
        ("base: &base\n  size: 8\ntrain:\n  ‹›<<: *base\n", "\"size\": 64\n  "),
        ("base: &base\n  size: 8\ntrain:\n  <<: *base\n  size: ‹9›\n", "64"),
        ("a: &a {size: 8}\nb: &b {<<: *a}\ntrain: {‹›<<: [*b]}\n", "\"size\": 64, "),
        ("base: &base\n  size: 8\ntrain: ‹*base›\n", "{<<: *base, \"size\": 64}"),
    ] {
        changes("a.yaml", marked, "train.size", new);
    }
    changes("a.YML", "stages:\n  - size: 1\n  - size: ‹2›", "stages.1.size", "64");
}

#[test]
fn json_and_toml() {
    changes(
        "a.json",
        "{\n\t\"é\": [NaN,-Infinity, \"NaN\"], // a \" note\n\t\"train\": {\"size\": ‹\"auto\"›,}}",
        "train.size",
        "64",
    );
    changes("a.toml", "size = 1 # é\n[train]\nsize = ‹1_0› # note\n", "train.size", "64");
    changes("a.toml", "[[runs]]\nsize = 1\n[[runs]]\ndata = { size = ‹2› }\n", "runs.1.data.size", "64");
}

#[test]
fn python() {
    for (marked, key, new) in [
        ("# size = é\ntext = 'size = 1'\nsize: int = ‹2 * 4›  # note\nf(size=size)\n", "size", "64"),
        ("class Config:\n    size = ‹8›\nf(size=Config.size)\n", "size", "64"),
        ("class A:\n    size = 8\nclass B:\n    size = ‹8›\n", "B.size", "64"),
        ("length, size = 1, ‹2›\n", "size", "64"),
        ("config = {'train': {\"size\": ‹8›}}\n", "config.train.size", "64"),
        ("config = dict(size=‹8›)\n", "config.size", "64"),
        ("os.environ['SIZE'] = ‹'8'›\n", "SIZE", "\"64\""),
        ("loader = data.DataLoader(rows, size=‹8›)\n", "size", "64"),
        ("size = 1\nif large:\n    size = ‹2›\n", "size@3", "64"),
        ("size = ‹(\n    8\n)›\nrest = 1\n", "size", "(64\n\n)"),
    ] {
        changes("a.py", marked, key, new);
    }
}

#[test]
fn a_notebooks_cell() {
    let saved = r#"{"cells": [{"cell_type": "markdown", "source": "size = 0", "outputs": [NaN]},
        {"cell_type": "code", "source": ["%env size=1\n", "!echo 'é\n", "size = 8\n"]},
        {"cell_type": "code", "source": "size = 9"}]}"#;
    assert!(set("a.ipynb", saved, "size@1.3", "64").contains(r#""%env size=1\n!echo 'é\nsize = 64\n""#));
    let listed = "`size@1.3` (cell 1, line 3), `size@2.1` (cell 2, line 1)";
    assert_eq!(
        set("a.ipynb", saved, "size", "64"),
        format!("has `size` more than once; give one of {listed}")
    );
}

#[test]
fn a_value_is_never_code() {
    for (value, spelt) in [
        ("__import__('os').system(\"x\")", r#""__import__('os').system(\"x\")""#),
        ("1\nevil()", r#""1\nevil()""#),
        ("!!python/object:os.x", r#""!!python/object:os.x""#),
        ("007", r#""007""#),
        ("\"12\"", r#""12""#),
        ("-1.5e+3", "-1.5e+3"),
    ] {
        assert_eq!(set("a.py", "a = 1\n", "a", value), format!("a = {spelt}\n"));
        assert_eq!(set("a.yaml", "a: 1\n", "a", value), format!("a: {spelt}\n"));
    }
    assert_eq!(
        [set("a.py", "a = 1", "a", "true"), set("a.toml", "a = 1", "a", "True")],
        ["a = True", "a = true"]
    );
}

#[test]
fn a_number_is_spelt_as_each_reader_takes_it() {
    for (typed, in_yaml, elsewhere) in
        [("1e-4", "1.0e-4", "1e-4"), ("2E5", "2.0e+5", "2e5"), ("-.5", "-0.5", "-0.5"), ("3.", "3.0", "3.0")]
    {
        assert_eq!(set("a.yaml", "a: 1", "a", typed), format!("a: {in_yaml}"));
        assert_eq!(set("a.toml", "a = 1", "a", typed), format!("a = {elsewhere}"));
    }
    for text in [".", "e5", "1e", "1.2.3", "-"] {
        assert_eq!(set("a.yaml", "a: 1", "a", text), format!("a: \"{text}\""));
    }
}

#[test]
fn other_encodings_are_kept() {
    let edit = |name, saved: &[u8]| memfit_edit::set(Path::new(name), saved, "a", "22").unwrap();
    assert_eq!(edit("a.py", b"# gr\xf6\xdfe\na = 1\n"), b"# gr\xf6\xdfe\na = 22\n");
    let wide = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    assert_eq!(edit("a.json", &wide("\u{feff}{\"a\": 1}")), wide("\u{feff}{\"a\": 22}"));
}

#[test]
fn a_key_that_is_missing_gets_the_candidates_and_their_lines() {
    let saved = "rate: 1\ntrain:\n  batch_size: 8\neval:\n  batch_size: 8\n";
    let listed = "give one of `train.batch_size` (line 3), `eval.batch_size` (line 5)";
    assert_eq!(set("a.yaml", saved, "batch", "1"), format!("has no value `batch`; {listed}"));
    assert!(set("a.yaml", "a: [1\nb: 2", "a", "1").starts_with("is not valid YAML"));
    assert!(set("a.ini", "a = 1", "a", "1").starts_with("is of no kind"));
}

#[test]
fn a_file_that_is_cut_anywhere_gives_a_file_or_an_error() {
    for (name, saved) in [
        ("a.yaml", "b: &b {a: é}\n? [x]\n: 1\nc:\n  <<: *b\n  d: >\n    ü\na: 'q'\n"),
        ("a.toml", "é = 'x'\na = [1, {b = 2}]\n"),
        ("a.json", "{\"é\": [1, null], \"a\": 2}"),
        ("a.py", "def f(a=1):\n    a, é = g(a={'a': 1}), 2\n"),
        ("a.ipynb", "{\"cells\": [3, {\"cell_type\": \"code\"}]}"),
    ] {
        for length in 0..=saved.len() {
            if let Ok(edited) = memfit_edit::set(Path::new(name), &saved.as_bytes()[..length], "a", "64") {
                assert!(String::from_utf8_lossy(&edited).contains("64"));
            }
        }
    }
}
