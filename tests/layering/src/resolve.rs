//! Follows paths to the modules that define what they name.

use crate::module::{Kind, Module, ModuleId, Path};

/// What a path stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Module(ModuleId),
    /// Something that this module defines.
    Within(ModuleId),
    /// Something of another crate.
    Outside,
}

/// One file's mention of something in another. Both are given by the modules that they are.
pub struct Import {
    pub from: ModuleId,
    pub to: ModuleId,
    pub path: Path,
}

/// What a name is looked up as.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    /// A module if there is one, or else a type.
    Prefix,
    Only(Kind),
}

/// The lookups in progress, since globs may import one another.
type Trail = Vec<(ModuleId, String, Wanted)>;

pub struct Crate {
    pub modules: Vec<Module>,
}

impl Crate {
    /// Every import between two files.
    pub fn imports(&self) -> Vec<Import> {
        let mut imports = Vec::new();
        for (id, module) in self.modules.iter().enumerate() {
            let mut add = |path: &Path, to: ModuleId| {
                let (from, to) = (module.file_module, self.modules[to].file_module);
                imports.extend((from != to).then(|| Import { from, to, path: path.clone() }));
            };
            for import in &module.uses {
                // Naming a module imports nothing yet: the paths that go through it do.
                let targets = match import.name {
                    Some(_) => [Kind::Item, Kind::Macro].map(|kind| self.definer(id, &import.path, kind)),
                    None => [self.container(id, &import.path).filter(|to| !self.contains(*to, id)), None],
                };
                let is_import = |to: &ModuleId| !(import.is_reexport && self.contains(id, *to));
                targets.into_iter().flatten().filter(is_import).for_each(|to| add(&import.path, to));
            }
            for (path, kind) in &module.mentions {
                if let Some(to) = self.definer(id, path, *kind) {
                    add(path, to);
                }
            }
        }
        imports
    }

    /// The module that defines the item or macro.
    pub fn definer(&self, from: ModuleId, path: &Path, kind: Kind) -> Option<ModuleId> {
        match self.resolve(from, &path.segments, Wanted::Only(kind), &mut Trail::new()) {
            Some(Target::Within(module)) => Some(module),
            // A macro is in scope, with no import, in all the text that follows it.
            None if kind == Kind::Macro && path.segments.len() == 1 => {
                let defines = |id: &ModuleId| self.defines(*id, &path.segments[0], kind);
                let mut outwards = std::iter::successors(Some(from), |id| self.modules[*id].parent);
                outwards.find(defines).or_else(|| (0..self.modules.len()).find(defines))
            }
            _ => None,
        }
    }

    /// The module that a path names, or that defines what it names.
    pub fn container(&self, from: ModuleId, path: &Path) -> Option<ModuleId> {
        match self.resolve(from, &path.segments, Wanted::Prefix, &mut Trail::new())? {
            Target::Module(module) | Target::Within(module) => Some(module),
            Target::Outside => None,
        }
    }

    /// Whether `inner` is `outer`, or is somewhere inside it.
    pub fn contains(&self, outer: ModuleId, inner: ModuleId) -> bool {
        self.modules[inner].path.starts_with(&self.modules[outer].path)
    }

    fn defines(&self, id: ModuleId, name: &str, kind: Kind) -> bool {
        self.modules[id].definitions.iter().any(|(defined, its_kind)| defined == name && *its_kind == kind)
    }

    fn resolve(
        &self,
        from: ModuleId,
        segments: &[String],
        wanted: Wanted,
        trail: &mut Trail,
    ) -> Option<Target> {
        let mut at = from;
        for (index, name) in segments.iter().enumerate() {
            let is_last = index + 1 == segments.len();
            let found = match name.as_str() {
                "crate" => Some(Target::Module(0)),
                "self" => Some(Target::Module(at)),
                "super" => self.modules[at].parent.map(Target::Module),
                _ => self.look_up(at, name, if is_last { wanted } else { Wanted::Prefix }, trail),
            };
            match found {
                Some(Target::Module(module)) if !is_last => at = module,
                Some(Target::Module(_)) if wanted != Wanted::Prefix => return None,
                Some(target) => return Some(target),
                None if index == 0 && !is_last => return Some(Target::Outside),
                None if index > 0
                    && wanted != Wanted::Only(Kind::Macro)
                    && self.is_unseen(at, name, trail) =>
                {
                    return Some(Target::Within(at));
                }
                None => return None,
            }
        }
        None
    }

    /// Whether nothing has this name in the module, so that a macro must have made it there.
    fn is_unseen(&self, id: ModuleId, name: &str, trail: &mut Trail) -> bool {
        let others = [Wanted::Prefix, Wanted::Only(Kind::Macro)];
        others.iter().all(|wanted| self.look_up(id, name, *wanted, trail).is_none())
    }

    fn look_up(&self, id: ModuleId, name: &str, wanted: Wanted, trail: &mut Trail) -> Option<Target> {
        let step = (id, name.to_owned(), wanted);
        if trail.contains(&step) {
            return None;
        }
        trail.push(step);
        let found = self
            .look_up_named(id, name, wanted, trail)
            .or_else(|| self.look_up_in_globs(id, name, wanted, trail));
        trail.pop();
        let is_macro_made = || {
            wanted != Wanted::Only(Kind::Macro)
                && name.starts_with(char::is_uppercase)
                && self.modules[id].macro_made.iter().any(|made| made == name)
        };
        found.or_else(|| is_macro_made().then_some(Target::Within(id)))
    }

    fn look_up_named(&self, id: ModuleId, name: &str, wanted: Wanted, trail: &mut Trail) -> Option<Target> {
        let module = &self.modules[id];
        let kind = match (wanted, module.children.iter().find(|(child, _)| child == name)) {
            (Wanted::Prefix, Some((_, child))) => return Some(Target::Module(*child)),
            (Wanted::Prefix, None) => Kind::Item,
            (Wanted::Only(kind), _) => kind,
        };
        if id == 0
            && kind == Kind::Macro
            && let Some(home) =
                self.modules.iter().position(|it| it.exported_macros.iter().any(|it| it == name))
        {
            return Some(Target::Within(home));
        }
        // An imported module goes before a function of the same name.
        let mut imports = module.uses.iter().filter(|import| import.name.as_deref() == Some(name));
        let is_crate = |path: &Path| wanted == Wanted::Prefix && path.segments.len() == 1;
        let imported = imports.find_map(|import| {
            let found = self.resolve(id, &import.path.segments, wanted, trail);
            found.or(is_crate(&import.path).then_some(Target::Outside))
        });
        match imported {
            Some(Target::Module(_)) => imported,
            _ if self.defines(id, name, kind) => Some(Target::Within(id)),
            _ => imported,
        }
    }

    fn look_up_in_globs(
        &self,
        id: ModuleId,
        name: &str,
        wanted: Wanted,
        trail: &mut Trail,
    ) -> Option<Target> {
        self.modules[id].uses.iter().filter(|import| import.name.is_none()).find_map(|glob| {
            match self.resolve(id, &glob.path.segments, Wanted::Prefix, trail)? {
                Target::Module(module) => self.look_up(module, name, wanted, trail),
                Target::Within(_) | Target::Outside => None,
            }
        })
    }
}
