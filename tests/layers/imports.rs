//! Finds which file of a crate names an item of which other file.

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Item, Meta, Token, UseTree};

/// The file `from` names something that the file `to` defines. Both are relative to the source folder.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Import {
    pub from: String,
    pub to: String,
    pub name: String,
    /// The name is that of a module, on the way to an item.
    pub is_module: bool,
}

/// Reads the crate whose root is `source/lib.rs`, without its test code.
pub fn read_imports(source: &Path) -> BTreeSet<Import> {
    let mut reader = Reader { source, modules: Modules::new(), current: Vec::new() };
    reader.read_file("lib.rs".to_string());
    let modules = reader.modules;

    let mut imports = BTreeSet::new();
    for (scope, module) in &modules {
        for path in &module.paths {
            for length in 1..=path.len() {
                for target in resolve(&modules, scope, &path[..length], &mut Vec::new()) {
                    let (owner, name, is_module) = match &target {
                        Target::Item(owner, name) => (owner, name, false),
                        Target::Module(owner) if !owner.is_empty() => (owner, &owner[owner.len() - 1], true),
                        _ => continue,
                    };
                    let to = modules[owner].file.clone();
                    if to != module.file {
                        imports.insert(Import { from: module.file.clone(), to, name: name.clone(), is_module });
                    }
                }
            }
        }
    }
    imports
}

type Segments = Vec<String>;
type Modules = BTreeMap<Segments, Module>;

#[derive(Default)]
struct Module {
    file: String,
    items: BTreeSet<String>,
    /// The name that each `use` binds, or `*`, and its path. A `use` inside a function counts for the whole module.
    uses: Vec<(String, Segments)>,
    /// Every path that the module's code has.
    paths: BTreeSet<Segments>,
}

#[derive(Clone)]
enum Target {
    Module(Segments),
    /// The module that defines an item, and the item's name there.
    Item(Segments, String),
    OtherCrate,
}

/// The `use` declarations that are being followed, by module and bound name. None can resolve its own path.
type Followed = Vec<(Segments, String)>;

/// Returns all that `path` may mean in `scope`. A module, a function and a macro can share a name.
fn resolve(modules: &Modules, scope: &Segments, path: &[String], followed: &mut Followed) -> Vec<Target> {
    let mut targets = vec![Target::Module(scope.clone())];
    for segment in path {
        let Some(Target::Module(module)) = targets.iter().find(|target| matches!(target, Target::Module(_))) else {
            // The rest names a variant or an associated item.
            break;
        };
        targets = match segment.as_str() {
            "crate" => vec![Target::Module(Vec::new())],
            "self" => vec![Target::Module(module.clone())],
            "super" => vec![Target::Module(module[..module.len().saturating_sub(1)].to_vec())],
            name => look_up(modules, module, name, followed),
        };
    }
    if targets.is_empty() { vec![Target::OtherCrate] } else { targets }
}

/// Looks in `scope`, and then in the modules that its globs reach, each once.
fn look_up(modules: &Modules, scope: &Segments, name: &str, followed: &mut Followed) -> Vec<Target> {
    let mut scopes = vec![scope.clone()];
    let mut next = 0;
    while let Some(scope) = scopes.get(next).cloned() {
        let mut targets = follow_uses(modules, &scope, name, followed);
        let child = [&scope[..], &[name.to_string()]].concat();
        if modules.contains_key(&child) {
            targets.push(Target::Module(child));
        }
        if modules[&scope].items.contains(name) {
            targets.push(Target::Item(scope.clone(), name.to_string()));
        }
        if !targets.is_empty() {
            return targets;
        }

        for target in follow_uses(modules, &scope, "*", followed) {
            match target {
                Target::Module(other) if !scopes.contains(&other) => scopes.push(other),
                _ => {}
            }
        }
        next += 1;
    }
    Vec::new()
}

/// Resolves each `use` of `scope` that binds `name`.
fn follow_uses(modules: &Modules, scope: &Segments, name: &str, followed: &mut Followed) -> Vec<Target> {
    let key = (scope.clone(), name.to_string());
    if followed.contains(&key) {
        return Vec::new();
    }
    followed.push(key);
    let mut targets = Vec::new();
    for (_, path) in modules[scope].uses.iter().filter(|(bound, _)| bound == name) {
        targets.extend(resolve(modules, scope, path, followed));
    }
    followed.pop();
    targets
}

/// Whether a `cfg` condition can hold only in a test.
fn needs_test(condition: &Meta) -> bool {
    match condition {
        Meta::Path(name) => name.is_ident("test") || name.is_ident("doctest"),
        Meta::List(list) if list.path.is_ident("cfg") || list.path.is_ident("all") => {
            list.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated).unwrap().iter().any(needs_test)
        }
        _ => false,
    }
}

fn is_test_code(node: &impl ToTokens) -> bool {
    let leading_attributes = |input: ParseStream| {
        let attributes = Attribute::parse_outer(input)?;
        input.parse::<TokenStream>()?;
        Ok(attributes)
    };
    leading_attributes.parse2(node.to_token_stream()).unwrap().iter().any(|attribute| needs_test(&attribute.meta))
}

struct Reader<'a> {
    source: &'a Path,
    modules: Modules,
    current: Segments,
}

impl Reader<'_> {
    fn module(&mut self) -> &mut Module {
        self.modules.entry(self.current.clone()).or_default()
    }

    fn read_file(&mut self, file: String) {
        let text = fs::read_to_string(self.source.join(&file)).unwrap_or_else(|error| panic!("{file}: {error}"));
        let syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{file}: {error}"));
        self.module().file = file;
        self.visit_file(&syntax);
    }

    fn read_use(&mut self, tree: &UseTree, mut path: Segments) {
        let bound = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.read_use(&step.tree, path);
            }
            UseTree::Group(group) => return group.items.iter().for_each(|tree| self.read_use(tree, path.clone())),
            UseTree::Name(last) => {
                if last.ident != "self" {
                    path.push(last.ident.to_string());
                }
                path[path.len() - 1].clone()
            }
            UseTree::Rename(last) => {
                path.push(last.ident.to_string());
                last.rename.to_string()
            }
            UseTree::Glob(_) => "*".to_string(),
        };
        self.module().paths.insert(path.clone());
        self.module().uses.push((bound, path));
    }

    /// A macro's input has no fixed syntax, so this takes each run of names joined by `::` for a path.
    fn read_tokens(&mut self, tokens: TokenStream) {
        let mut path = Segments::new();
        let mut colons = 0;
        for token in tokens {
            if matches!(&token, TokenTree::Punct(mark) if mark.as_char() == ':') {
                colons += 1;
                continue;
            }
            if colons != 2 {
                path.clear();
            }
            colons = 0;
            match token {
                TokenTree::Ident(name) => path.push(name.to_string()),
                TokenTree::Group(group) => self.read_tokens(group.stream()),
                _ => path.clear(),
            }
            if path.len() > 1 {
                self.module().paths.insert(path.clone());
            }
        }
    }

    /// Takes what a macro call declares, as in `thread_local! { static NAME: ... }`, for items of the module.
    fn read_declarations(&mut self, tokens: TokenStream) {
        let words: Vec<String> = tokens.into_iter().map(|token| token.to_string()).collect();
        for pair in words.windows(2) {
            if ["const", "enum", "fn", "static", "struct", "type"].contains(&pair[0].as_str()) {
                self.module().items.insert(pair[1].clone());
            }
        }
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        if is_test_code(item) {
            return;
        }
        let name = match item {
            Item::Const(item) => Some(&item.ident),
            Item::Enum(item) => Some(&item.ident),
            Item::Fn(item) => Some(&item.sig.ident),
            Item::Static(item) => Some(&item.ident),
            Item::Struct(item) => Some(&item.ident),
            Item::Trait(item) => Some(&item.ident),
            Item::Type(item) => Some(&item.ident),
            Item::Union(item) => Some(&item.ident),
            Item::Macro(item) => {
                self.read_declarations(item.mac.tokens.clone());
                item.ident.as_ref()
            }
            _ => None,
        };
        self.module().items.extend(name.map(ToString::to_string));
        visit::visit_item(self, item);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        let outer_file = self.module().file.clone();
        self.current.push(item.ident.to_string());
        if item.content.is_some() {
            self.module().file = outer_file;
            visit::visit_item_mod(self, item);
        } else {
            let stem = self.current.join("/");
            let is_folder = self.source.join(&stem).join("mod.rs").exists();
            self.read_file(if is_folder { stem + "/mod.rs" } else { stem + ".rs" });
        }
        self.current.pop();
    }

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.read_use(&item.tree, Segments::new());
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.module().paths.insert(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.read_tokens(call.tokens.clone());
    }

    fn visit_impl_item(&mut self, item: &syn::ImplItem) {
        if !is_test_code(item) {
            visit::visit_impl_item(self, item);
        }
    }

    fn visit_field(&mut self, field: &syn::Field) {
        if !is_test_code(field) {
            visit::visit_field(self, field);
        }
    }

    fn visit_stmt(&mut self, statement: &syn::Stmt) {
        if !is_test_code(statement) {
            visit::visit_stmt(self, statement);
        }
    }
}
