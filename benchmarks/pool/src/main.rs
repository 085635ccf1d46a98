//! The pool's waste beside PyTorch's allocator, and its speed beside two Rust allocators, as Markdown tables.
//!
//!     MEMFIT_SHARED=FOLDER cargo run --release --manifest-path benchmarks/pool/Cargo.toml [waste|traces|scale]
//!
//! FOLDER holds PyTorch snapshots from real cards in data/snapshots/. Without it, only `scale` runs.
//! Each table's method is at the top of its file.

mod jobs;
mod speed;
mod waste;

fn main() {
    let only = std::env::args().nth(1);
    let wants = |table: &str| only.as_deref().is_none_or(|only| only == table);
    if wants("waste") || wants("traces") {
        let jobs = jobs::from_snapshots();
        if jobs.is_empty() {
            eprintln!(
                "No snapshots in $MEMFIT_SHARED/data/snapshots, so the tables on real traces are left out."
            );
        }
        if wants("waste") && !jobs.is_empty() {
            waste::print(&jobs);
        }
        if wants("traces") && !jobs.is_empty() {
            speed::print_traces(&jobs);
        }
    }
    if wants("scale") {
        speed::print_scale();
    }
}

fn print_header(title: &str, columns: &[&str]) {
    println!("\n### {title}\n\n| {} |\n|---|{}", columns.join(" | "), "---:|".repeat(columns.len() - 1));
}

fn print_row(name: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {name} | {} |", cells.into_iter().collect::<Vec<_>>().join(" | "));
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
