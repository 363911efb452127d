//! Reads a crate's files into [`Module`]s.

use std::fs;
use std::path::PathBuf;

use proc_macro2::{Delimiter, Ident, Span, TokenStream, TokenTree};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ImplItem, Item, Meta, Stmt, Token, TraitItem, Type, UseTree, Visibility};

use crate::module::{Kind, Module, ModuleId, Path, Use};

const DEFINING_KEYWORDS: [&str; 8] = ["struct", "enum", "union", "trait", "type", "fn", "const", "static"];

/// The modules under `source`/lib.rs. It panics if a file cannot be read or parsed.
pub fn read_crate(source: &std::path::Path) -> Vec<Module> {
    let mut reader =
        Reader { source: source.into(), modules: vec![Module::default()], current: 0, locals: vec![] };
    reader.read_file("lib.rs".into());
    reader.modules
}

struct Reader {
    source: PathBuf,
    modules: Vec<Module>,
    current: ModuleId,
    /// The variables bound so far in this function, which hide items of the same name.
    locals: Vec<String>,
}

impl Reader {
    fn module(&mut self) -> &mut Module {
        &mut self.modules[self.current]
    }

    fn read_file(&mut self, file: String) {
        let text =
            fs::read_to_string(self.source.join(&file)).unwrap_or_else(|error| panic!("{file}: {error}"));
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{file}: {error}"));
        (self.module().file, self.module().file_module) = (file, self.current);
        if !is_test_only(&syntax.attrs) {
            self.visit_file(&syntax);
        }
    }

    fn file_of_child(&self, name: &str) -> Option<String> {
        let stem = [&self.modules[self.current].path[..], &[name.into()]].concat().join("/");
        [format!("{stem}.rs"), format!("{stem}/mod.rs")]
            .into_iter()
            .find(|file| self.source.join(file).is_file())
    }

    fn read_child(&mut self, name: String, inline: Option<&[Item]>) {
        let (parent, child, file) = (self.current, self.modules.len(), self.file_of_child(&name));
        let outer = self.module();
        outer.children.push((name.clone(), child));
        let module = Module {
            path: [&outer.path[..], &[name]].concat(),
            parent: Some(parent),
            file: outer.file.clone(),
            file_module: outer.file_module,
            ..Module::default()
        };
        self.modules.push(module);
        self.current = child;
        match (inline, file) {
            (Some(items), _) => items.iter().for_each(|item| self.visit_item(item)),
            (None, Some(file)) => self.read_file(file),
            (None, None) => panic!("module {} has no file in the usual place", self.module().path.join("::")),
        }
        self.current = parent;
    }

    fn read_use(&mut self, tree: &UseTree, mut segments: Vec<String>, is_reexport: bool) {
        let (name, span) = match tree {
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|tree| self.read_use(tree, segments.clone(), is_reexport));
            }
            UseTree::Path(path) => {
                segments.push(name_of(&path.ident));
                return self.read_use(&path.tree, segments, is_reexport);
            }
            UseTree::Glob(glob) => (None, glob.star_token.span),
            UseTree::Name(syn::UseName { ident }) => {
                segments.extend((ident != "self").then(|| name_of(ident)));
                (segments.last().cloned(), ident.span())
            }
            UseTree::Rename(syn::UseRename { ident, rename, .. }) => {
                segments.extend((ident != "self").then(|| name_of(ident)));
                (Some(name_of(rename)), ident.span())
            }
        };
        self.module().uses.push(Use { name, path: Path { segments, line: span.start().line }, is_reexport });
    }

    fn read_item_macro(&mut self, item: &syn::ItemMacro) {
        if let Some(name) = item.ident.as_ref().map(name_of) {
            if item.attrs.iter().any(|attribute| attribute.path().is_ident("macro_export")) {
                self.module().exported_macros.push(name.clone());
            }
            return self.module().definitions.push((name, Kind::Macro));
        }
        let tokens: Vec<_> = item.mac.tokens.clone().into_iter().collect();
        for pair in tokens.windows(2) {
            if let [TokenTree::Ident(keyword), TokenTree::Ident(name)] = pair
                && DEFINING_KEYWORDS.iter().any(|known| keyword == known)
            {
                self.module().definitions.push((name_of(name), Kind::Item));
            }
        }
        let paths: Vec<_> = paths_in(item.mac.tokens.clone()).into_iter().map(|found| found.path).collect();
        for Path { segments, .. } in &paths {
            if let [name] = &segments[..] {
                self.module().macro_made.push(name.clone());
            }
        }
        if item.mac.path.segments.last().is_some_and(|last| last.ident == "protocols") {
            self.module().protocols.extend(paths);
        }
    }

    /// The list may declare the modules that it names.
    fn read_listed_protocols(&mut self) {
        for Path { mut segments, .. } in self.module().protocols.clone() {
            let name = segments.swap_remove(0);
            if self.file_of_child(&name).is_some()
                && self.module().children.iter().all(|child| child.0 != name)
            {
                self.read_child(name, None);
            }
        }
    }

    fn mention(&mut self, path: Path, kind: Kind) {
        if kind == Kind::Macro || !matches!(&path.segments[..], [name] if self.locals.contains(name)) {
            self.module().mentions.push((path, kind));
        }
    }

    fn note_call(&mut self, name: &Ident) {
        self.module().calls.push((name_of(name), name.span().start().line));
    }

    fn note_unsafe(&mut self, span: Option<Span>) {
        let module = self.module();
        module.first_unsafe = module.first_unsafe.or(span.map(|span| span.start().line));
    }
}

impl Visit<'_> for Reader {
    fn visit_file(&mut self, file: &syn::File) {
        visit::visit_file(self, file);
        self.read_listed_protocols();
    }

    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(item) => (&item.attrs, Some(&item.ident)),
            Item::Enum(item) => (&item.attrs, Some(&item.ident)),
            Item::Fn(item) => (&item.attrs, Some(&item.sig.ident)),
            Item::Static(item) => (&item.attrs, Some(&item.ident)),
            Item::Struct(item) => (&item.attrs, Some(&item.ident)),
            Item::Trait(item) => (&item.attrs, Some(&item.ident)),
            Item::Type(item) => (&item.attrs, Some(&item.ident)),
            Item::Union(item) => (&item.attrs, Some(&item.ident)),
            Item::ForeignMod(item) => (&item.attrs, None),
            Item::Impl(item) => (&item.attrs, None),
            Item::Macro(item) => (&item.attrs, None),
            Item::Mod(item) => (&item.attrs, None),
            Item::Use(item) => (&item.attrs, None),
            _ => return,
        };
        if is_test_only(attributes) {
            return;
        }
        self.module().definitions.extend(name.map(|name| (name_of(name), Kind::Item)));
        match item {
            Item::Mod(item) => {
                return self
                    .read_child(name_of(&item.ident), item.content.as_ref().map(|(_, items)| &items[..]));
            }
            Item::Use(item) => {
                return self.read_use(&item.tree, Vec::new(), !matches!(item.vis, Visibility::Inherited));
            }
            Item::Macro(item) => self.read_item_macro(item),
            Item::Trait(item) => self.note_unsafe(item.unsafety.map(|token| token.span)),
            Item::ForeignMod(item) => self.note_unsafe(item.unsafety.map(|token| token.span)),
            Item::Impl(item) => {
                self.note_unsafe(item.unsafety.map(|token| token.span));
                self.module().impls.extend(path_of_type(&item.self_ty).filter(|_| item.trait_.is_none()));
            }
            _ => {}
        }
        let outer = std::mem::take(&mut self.locals);
        visit::visit_item(self, item);
        self.locals = outer;
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if let ImplItem::Fn(syn::ImplItemFn { attrs, .. }) | ImplItem::Const(syn::ImplItemConst { attrs, .. }) =
            item
            && is_test_only(attrs)
        {
            return;
        }
        self.locals.clear();
        visit::visit_impl_item(self, item);
    }

    fn visit_trait_item(&mut self, item: &TraitItem) {
        if !matches!(item, TraitItem::Fn(function) if is_test_only(&function.attrs)) {
            self.locals.clear();
            visit::visit_trait_item(self, item);
        }
    }

    fn visit_stmt(&mut self, statement: &Stmt) {
        match statement {
            Stmt::Local(syn::Local { attrs, .. })
            | Stmt::Macro(syn::StmtMacro { attrs, .. })
            | Stmt::Expr(
                Expr::Block(syn::ExprBlock { attrs, .. })
                | Expr::Call(syn::ExprCall { attrs, .. })
                | Expr::If(syn::ExprIf { attrs, .. })
                | Expr::MethodCall(syn::ExprMethodCall { attrs, .. })
                | Expr::Unsafe(syn::ExprUnsafe { attrs, .. }),
                _,
            ) if is_test_only(attrs) => {}
            _ => visit::visit_stmt(self, statement),
        }
    }

    fn visit_field(&mut self, field: &syn::Field) {
        if !is_test_only(&field.attrs) {
            visit::visit_field(self, field);
        }
    }

    fn visit_field_value(&mut self, field: &syn::FieldValue) {
        if !is_test_only(&field.attrs) {
            visit::visit_field_value(self, field);
        }
    }

    fn visit_variant(&mut self, variant: &syn::Variant) {
        if !is_test_only(&variant.attrs) {
            visit::visit_variant(self, variant);
        }
    }

    fn visit_arm(&mut self, arm: &syn::Arm) {
        if !is_test_only(&arm.attrs) {
            visit::visit_arm(self, arm);
        }
    }

    fn visit_attribute(&mut self, attribute: &Attribute) {
        self.note_unsafe(attribute.path().get_ident().filter(|name| *name == "unsafe").map(Ident::span));
    }

    /// `pub(in path)` imports nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}

    fn visit_signature(&mut self, signature: &syn::Signature) {
        self.note_unsafe(signature.unsafety.map(|token| token.span));
        visit::visit_signature(self, signature);
    }

    fn visit_expr(&mut self, expression: &Expr) {
        match expression {
            Expr::Unsafe(block) => self.note_unsafe(Some(block.unsafe_token.span)),
            Expr::MethodCall(call) => self.note_call(&call.method),
            // A function that is passed on is as good as called.
            Expr::Path(syn::ExprPath { path, .. }) => {
                if let Some(last) = path.segments.last()
                    && (path.segments.len() > 1 || !self.locals.contains(&name_of(&last.ident)))
                {
                    self.note_call(&last.ident);
                }
            }
            _ => {}
        }
        visit::visit_expr(self, expression);
    }

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        let name = name_of(&pattern.ident);
        if name.starts_with(char::is_uppercase) {
            self.mention(Path { segments: vec![name], line: pattern.ident.span().start().line }, Kind::Item);
        } else {
            self.locals.push(name);
        }
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.mention(plain(path), Kind::Item);
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.mention(plain(&call.path), Kind::Macro);
        for Found { path, is_called, is_macro, is_member } in paths_in(call.tokens.clone()) {
            let last = path.segments.last().cloned().unwrap_or_default();
            if last == "unsafe" {
                self.module().first_unsafe.get_or_insert(path.line);
            }
            // A lone word in lower case is most likely a variable or a field.
            let is_item = is_called || path.segments.len() > 1 || last.starts_with(char::is_uppercase);
            if is_called {
                self.module().calls.push((last, path.line));
            }
            if !is_member && (is_item || is_macro) {
                self.mention(path, if is_macro { Kind::Macro } else { Kind::Item });
            }
        }
    }
}

/// A path among a macro's tokens.
struct Found {
    path: Path,
    is_called: bool,
    is_macro: bool,
    /// It is a field, a method or the macro's own variable.
    is_member: bool,
}

fn paths_in(tokens: TokenStream) -> Vec<Found> {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is =
        |at: usize, mark: char| matches!(tokens.get(at), Some(TokenTree::Punct(it)) if it.as_char() == mark);
    let (mut found, mut at) = (Vec::new(), 0);
    while let Some(token) = tokens.get(at) {
        let follows = |back: usize, mark| at.checked_sub(back).is_some_and(|before| is(before, mark));
        match token {
            TokenTree::Group(group) => found.extend(paths_in(group.stream())),
            TokenTree::Ident(first) => {
                let is_member = follows(1, '.') && !follows(2, '.')
                    || follows(1, ':') && follows(2, ':')
                    || follows(1, '$') && first != "crate";
                let mut path = Path { segments: vec![name_of(first)], line: first.span().start().line };
                while is(at + 1, ':')
                    && is(at + 2, ':')
                    && let Some(TokenTree::Ident(next)) = tokens.get(at + 3)
                {
                    path.segments.push(name_of(next));
                    at += 3;
                }
                let opens = |at| {
                    if let Some(TokenTree::Group(it)) = tokens.get(at) { Some(it.delimiter()) } else { None }
                };
                let is_called = opens(at + 1) == Some(Delimiter::Parenthesis);
                found.push(Found {
                    path,
                    is_called,
                    is_macro: is(at + 1, '!') && opens(at + 2).is_some(),
                    is_member,
                });
            }
            _ => {}
        }
        at += 1;
    }
    found
}

fn name_of(ident: &Ident) -> String {
    ident.to_string().trim_start_matches("r#").into()
}

fn plain(path: &syn::Path) -> Path {
    Path {
        segments: path.segments.iter().map(|segment| name_of(&segment.ident)).collect(),
        line: path.segments.first().map_or(0, |first| first.ident.span().start().line),
    }
}

fn path_of_type(written: &Type) -> Option<Path> {
    match written {
        Type::Path(named) => Some(plain(&named.path)),
        Type::TraitObject(object) => object.bounds.iter().find_map(|bound| match bound {
            syn::TypeParamBound::Trait(bound) => Some(plain(&bound.path)),
            _ => None,
        }),
        _ => None,
    }
}

fn is_test_only(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| attribute.path().is_ident("cfg") && needs_test(&attribute.meta))
}

/// Whether a condition is false in every build that ships.
fn needs_test(condition: &Meta) -> bool {
    let Meta::List(list) = condition else {
        return ["test", "loom"].iter().any(|it| condition.path().is_ident(it));
    };
    let parts = list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap_or_default();
    if list.path.is_ident("any") {
        parts.iter().all(needs_test)
    } else {
        !list.path.is_ident("not") && parts.iter().any(needs_test)
    }
}
