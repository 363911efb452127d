//! What is known of a module from its own text.

/// An index into the crate's modules. The root is 0.
pub type ModuleId = usize;

/// One name may stand for one thing of each kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Item,
    Macro,
}

/// A path as it is written.
#[derive(Clone, Debug)]
pub struct Path {
    pub segments: Vec<String>,
    pub line: usize,
}

/// One leaf of a `use`.
pub struct Use {
    /// The name that it binds, or `None` for a glob.
    pub name: Option<String>,
    pub path: Path,
    pub is_reexport: bool,
}

#[derive(Default)]
pub struct Module {
    /// From the crate's root.
    pub path: Vec<String>,
    pub parent: Option<ModuleId>,
    /// From the crate's source folder.
    pub file: String,
    /// The module that the file is. It is another one for `mod name { ... }`.
    pub file_module: ModuleId,
    pub children: Vec<(String, ModuleId)>,
    pub definitions: Vec<(String, Kind)>,
    /// Names given to macros that stand where an item may, and which probably define them.
    pub macro_made: Vec<String>,
    pub exported_macros: Vec<String>,
    pub uses: Vec<Use>,
    /// The paths in its code.
    pub mentions: Vec<(Path, Kind)>,
    /// The types of its inherent `impl` blocks.
    pub impls: Vec<Path>,
    /// The name and line of each function or method that it calls.
    pub calls: Vec<(String, usize)>,
    /// The paths in its `protocols!` list.
    pub protocols: Vec<Path>,
    pub first_unsafe: Option<usize>,
}
