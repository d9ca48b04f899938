//! Keeps the imports inside a crate running one way: a top-level module, with its folder, may name
//! only the modules that are listed before it. A re-export from the crate's root counts as a name
//! for the module that it comes from.

#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};

/// Each crate's source folder, and all of its top-level modules in order.
const LAYOUTS: &[(&str, &[&str])] = &[
    (
        "crates/scheduler/src",
        &[
            "id",
            "settings",
            "request",
            "decision",
            "model",
            "cache",
            "fleet",
            "tenant",
            "queue",
            "admission",
            "job",
            "policy",
            "scheduler",
            "guardrail",
        ],
    ),
    (
        "crates/gateway/src",
        &[
            "supervisor",
            "snapshot",
            "observe",
            "tenants",
            "fleet",
            "request",
            "experiment",
            "proxy",
            "server",
            "control",
        ],
    ),
];

#[test]
fn a_module_imports_only_those_listed_before_it() {
    for (folder, order) in LAYOUTS {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
        let read = |path: PathBuf| {
            let source = std::fs::read_to_string(&path).unwrap();
            (path.strip_prefix(&folder).unwrap().to_owned(), source)
        };
        let problems = problems(&rust_files(&folder).into_iter().map(read).collect(), order);
        assert!(problems.is_empty(), "in {}:\n{}", folder.display(), problems.join("\n"));
    }
}

#[test]
fn an_import_against_the_order_is_found_however_it_is_written() {
    let check = |file: &str, source: &str| {
        let root = "mod low; mod high; pub use high::{Thing, Other as Alias};";
        let files = [("lib.rs", root), ("high.rs", "use crate::low::Part;"), (file, source)];
        problems(&files.map(|(path, text)| (path.into(), text.into())).into(), &["low", "high"])
    };
    for (file, source) in [
        ("low.rs", "use crate::high::Thing;"),
        ("low.rs", "use crate::{low::Part, high::{self, Thing}};"),
        ("low.rs", "use crate::Alias;"),
        ("low.rs", "use crate::*;"),
        ("low.rs", "use super::Thing;"),
        ("low.rs", "fn f() { assert!(crate::high::check()) }"),
        ("low/mod.rs", "use super::high;"),
        ("low/part.rs", "mod tests { use super::super::super::Thing; }"),
        ("unlisted.rs", ""),
    ] {
        assert_eq!(check(file, source).len(), 1, "{file}: {source}");
    }
    for (file, source) in [
        ("low.rs", "mod tests { use super::*; } // crate::high"),
        ("low/part.rs", "use super::high; pub(crate) const NAME: &str = \"crate::high\";"),
    ] {
        assert_eq!(check(file, source), [""; 0], "{file}: {source}");
    }
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// `files` are a crate's sources, by their paths from its source folder.
fn problems(files: &BTreeMap<PathBuf, String>, order: &[&str]) -> Vec<String> {
    let root = Path::new("lib.rs");
    let reexports: BTreeMap<_, _> = paths_in(files[root].parse().unwrap(), 0)
        .into_iter()
        .filter(|path| order.contains(&path[0].as_str()))
        .map(|path| (path[path.len() - 1].clone(), path[0].clone()))
        .collect();
    let rank = |module: &str| order.iter().position(|listed| *listed == module);
    let mut problems = Vec::new();
    for (file, source) in files.iter().filter(|(file, _)| *file != root) {
        let stem = file.with_extension("");
        let module: Vec<_> = stem.iter().filter(|part| *part != "mod").collect();
        let Some(own_rank) = rank(module[0].to_str().unwrap()) else {
            problems.push(format!("{} is in no module that LAYOUTS lists", file.display()));
            continue;
        };
        let paths = paths_in(source.parse().unwrap(), module.len());
        for name in paths
            .iter()
            .filter(|path| path[0] == "crate")
            .map(|path| &path[1])
            .collect::<BTreeSet<_>>()
        {
            // What the root defines itself, or a glob of it, could lead anywhere.
            let target = rank(name).or_else(|| rank(reexports.get(name)?));
            if target.is_none_or(|target| target > own_rank) {
                problems.push(format!(
                    "{} imports crate::{name}, which is not before it",
                    file.display()
                ));
            }
        }
    }
    problems
}

/// Every path of two or more segments in code that lies `depth` modules below the crate's root.
/// Braces are expanded, and a chain of `super` that reaches the root becomes `crate`.
fn paths_in(code: TokenStream, depth: usize) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    walk(code, &[], depth, &mut paths);
    paths
}

fn walk(code: TokenStream, prefix: &[String], depth: usize, paths: &mut Vec<Vec<String>>) {
    let tokens: Vec<_> = code.into_iter().collect();
    let is = |back: usize, from: usize, text: &str| {
        from.checked_sub(back).is_some_and(|index| tokens[index].to_string() == text)
    };
    let mut path = prefix.to_vec();
    for (index, token) in tokens.iter().enumerate() {
        let continues =
            (is(1, index, ":") && is(2, index, ":")) || is(1, index, "as") || is(0, index, "as");
        if is(0, index, ":") {
            continue;
        }
        if !continues {
            note(std::mem::replace(&mut path, prefix.to_vec()), depth, paths);
        }
        match token {
            TokenTree::Group(group) if continues => {
                walk(group.stream(), &std::mem::replace(&mut path, prefix.to_vec()), depth, paths);
            }
            TokenTree::Group(group) => {
                walk(group.stream(), &[], depth + usize::from(is(2, index, "mod")), paths);
            }
            TokenTree::Ident(name) => path.push(name.to_string()),
            TokenTree::Punct(mark) if mark.as_char() == '*' => path.push("*".into()),
            TokenTree::Punct(_) | TokenTree::Literal(_) => {}
        }
    }
    note(path, depth, paths);
}

fn note(mut path: Vec<String>, depth: usize, paths: &mut Vec<Vec<String>>) {
    let supers = path.iter().take_while(|segment| *segment == "super").count();
    if supers > 0 && supers == depth {
        path.splice(..supers, ["crate".into()]);
    }
    if path.len() > 1 {
        paths.push(path);
    }
}
