//! The rules, and what is said when one is broken.

use std::collections::{BTreeMap, BTreeSet};

use crate::cycles::{Graph, Tangle, tangles};
use crate::module::{Kind, ModuleId};
use crate::parse::read_crate;
use crate::resolve::{Crate, Import};

/// The functions that give up the core.
const WAITS: [&str; 3] = ["sleep", "sleep_on", "yield_now"];

/// What one crate is held to. In every crate, no files and no sibling folders may import one another in a cycle, and
/// an inherent `impl` must be in the file that defines its type.
#[derive(Default)]
pub struct Rules<'a> {
    /// Every top-level module. Each may import only those before it.
    pub order: &'a [&'a str],
    /// Top-level modules of which none may import another.
    pub transports: &'a [&'a str],
    /// The top-level module with a `protocols!` list. Of the files that it names, none may import another.
    pub protocols: Option<&'a str>,
    /// The first and the last of the modules that may not sleep or yield, because they run under the worker's lock.
    pub never_wait: Option<(&'a str, &'a str)>,
    /// The public handles, whose methods stand with the feature that they belong to, in their type's own folder.
    pub handles: &'a [&'a str],
    /// Exactly the files that have `unsafe` in them.
    pub unsafe_files: &'a [&'a str],
}

impl Rules<'_> {
    /// What is wrong with the crate whose `lib.rs` is in `source`.
    pub fn check(&self, source: &std::path::Path) -> Vec<String> {
        let code = Crate { modules: read_crate(source) };
        // One import of each file by each other is enough to name.
        let mut imports = code.imports();
        imports.sort_by_key(|import| (import.from, import.to, import.path.line));
        imports.dedup_by_key(|import| (import.from, import.to));
        let mut check = Check { rules: self, code: &code, imports: &imports, faults: Vec::new() };
        check.file_cycles();
        check.folder_cycles();
        check.order();
        check.transports();
        check.protocols();
        check.impls();
        check.unsafe_files();
        check.waits();
        check.faults
    }
}

struct Check<'a> {
    rules: &'a Rules<'a>,
    code: &'a Crate,
    imports: &'a [Import],
    faults: Vec<String>,
}

impl<'a> Check<'a> {
    fn file(&self, id: ModuleId) -> &'a str {
        &self.code.modules[id].file
    }

    /// The top-level module that `id` is in.
    fn top(&self, id: ModuleId) -> Option<&'a str> {
        self.code.modules[id].path.first().map(String::as_str)
    }

    fn top_level(&self, name: &str) -> Option<ModuleId> {
        self.code.modules[0].children.iter().find(|(child, _)| child == name).map(|(_, id)| *id)
    }

    fn place(&self, name: &str) -> Option<usize> {
        self.rules.order.iter().position(|listed| *listed == name)
    }

    fn describe(&self, Import { from, to, path }: &Import) -> String {
        format!(
            "{}:{} imports `{}` from {}",
            self.file(*from),
            path.line,
            path.segments.join("::"),
            self.file(*to)
        )
    }

    fn report_cycle(&mut self, what: &str, Tangle { members, shortest }: Tangle<'_, String, &Import>) {
        let members: Vec<_> = members.into_iter().map(String::as_str).collect();
        let steps: Vec<_> = shortest.iter().map(|import| self.describe(import)).collect();
        self.faults.push(format!(
            "a cycle of {what} among {}:\n    {}",
            members.join(", "),
            steps.join("\n    ")
        ));
    }

    fn forbid(&mut self, why: &str, is_forbidden: impl Fn(&Self, &Import) -> bool) {
        for import in self.imports {
            if is_forbidden(self, import) {
                self.faults.push(format!("{why}: {}", self.describe(import)));
            }
        }
    }

    fn file_cycles(&mut self) {
        let mut graph = Graph::<String, _>::new();
        for import in self.imports {
            graph
                .entry(self.file(import.from).into())
                .or_default()
                .insert(self.file(import.to).into(), import);
        }
        tangles(&graph).into_iter().for_each(|tangle| self.report_cycle("files", tangle));
    }

    /// Each import counts between the two siblings that hold its ends. A file beside a folder is its sibling too.
    fn folder_cycles(&mut self) {
        let modules = &self.code.modules;
        let sibling = |path: &[String]| {
            let has_files = (modules.iter().enumerate()).any(|(id, it)| {
                it.file_module == id && it.path.len() > path.len() && it.path.starts_with(path)
            });
            let own = modules.iter().find(|it| it.path == path).filter(|_| !has_files);
            own.map_or_else(|| path.join("/") + "/", |own| own.file.clone())
        };
        let mut graph = Graph::<String, _>::new();
        for import in self.imports {
            let (from, to) = (&modules[import.from].path, &modules[import.to].path);
            if let Some(fork) = from.iter().zip(to).position(|(from, to)| from != to) {
                graph
                    .entry(sibling(&from[..=fork]))
                    .or_default()
                    .entry(sibling(&to[..=fork]))
                    .or_insert(import);
            }
        }
        for tangle in tangles(&graph) {
            if tangle.members.iter().any(|member| member.ends_with('/')) {
                self.report_cycle("folders", tangle);
            }
        }
    }

    fn order(&mut self) {
        for (name, id) in &self.code.modules[0].children {
            if self.place(name).is_none() && self.code.modules[*id].file_module == *id {
                self.faults.push(format!("module `{name}` has no place in the order"));
            }
        }
        let Rules { order, transports, never_wait, .. } = self.rules;
        let ends = never_wait.iter().flat_map(|(first, last)| [first, last]);
        for name in order.iter().chain(*transports).chain(ends).collect::<BTreeSet<_>>() {
            if self.top_level(name).is_none() {
                self.faults.push(format!("the rules name a module `{name}`, which does not exist"));
            }
        }
        self.forbid("against the order", |check, import| {
            let [from, to] = [import.from, import.to].map(|id| check.place(check.top(id)?));
            from.zip(to).is_some_and(|(from, to)| from < to)
        });
    }

    fn transports(&mut self) {
        self.forbid("one transport imports another", |check, import| {
            let ends = [import.from, import.to].map(|id| check.top(id));
            ends[0] != ends[1]
                && ends.iter().all(|end| end.is_some_and(|end| check.rules.transports.contains(&end)))
        });
    }

    fn protocols(&mut self) {
        let Some(name) = self.rules.protocols else { return };
        let (code, folder) = (self.code, self.top_level(name));
        let listed: BTreeSet<_> = (folder.into_iter())
            .flat_map(|folder| {
                let named =
                    code.modules[folder].protocols.iter().filter_map(move |it| code.container(folder, it));
                named.filter(move |id| *id != folder && code.contains(folder, *id))
            })
            .collect();
        if listed.is_empty() {
            self.faults.push(format!("module `{name}` has no `protocols!` list that names a file"));
        }
        self.forbid("one protocol imports another", |_, import| {
            let [from, to] =
                [import.from, import.to].map(|id| listed.iter().find(|it| code.contains(**it, id)));
            from.is_some() && to.is_some() && from != to
        });
    }

    fn impls(&mut self) {
        let folder = |file: &str| file.rsplit_once('/').map(|(folder, _)| folder.to_owned());
        for (id, module) in self.code.modules.iter().enumerate() {
            for path in &module.impls {
                if let Some(home) = self.code.definer(id, path, Kind::Item).map(|home| self.file(home))
                    && home != module.file
                    && !(path.segments.last().is_some_and(|name| self.rules.handles.contains(&name.as_str()))
                        && folder(home) == folder(&module.file))
                {
                    let (file, line, name) = (&module.file, path.line, path.segments.join("::"));
                    self.faults.push(format!("{file}:{line} has an `impl {name}`, which belongs in {home}"));
                }
            }
        }
    }

    fn unsafe_files(&mut self) {
        let found: BTreeMap<_, _> = self
            .code
            .modules
            .iter()
            .filter_map(|module| Some((&*module.file, module.first_unsafe?)))
            .collect();
        let listed = self.rules.unsafe_files;
        for (file, line) in found.iter().filter(|(file, _)| !listed.contains(file)) {
            self.faults.push(format!("{file}:{line} has `unsafe`, and is not listed for it"));
        }
        for file in listed.iter().filter(|file| !found.contains_key(*file)) {
            self.faults.push(format!("{file} is listed for `unsafe`, and has none"));
        }
    }

    fn waits(&mut self) {
        let Some((first, last)) = self.rules.never_wait else { return };
        let places = self.place(first)..=self.place(last);
        for (id, module) in self.code.modules.iter().enumerate() {
            if !self
                .top(id)
                .and_then(|top| self.place(top))
                .is_some_and(|place| places.contains(&Some(place)))
            {
                continue;
            }
            // An import counts too, since it may give the function another name.
            let imported = module.uses.iter().filter_map(|it| Some((it.path.segments.last()?, it.path.line)));
            for (name, line) in module.calls.iter().map(|(name, line)| (name, *line)).chain(imported) {
                if WAITS.contains(&name.as_str()) {
                    self.faults.push(format!("{}:{line} uses `{name}` under the worker's lock", module.file));
                }
            }
        }
    }
}
