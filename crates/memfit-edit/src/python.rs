//! Python: assignments, the entries of dictionaries that are assigned, and keyword arguments.

use std::rc::Rc;

use tree_sitter::{Node, Parser};

use crate::listing::{Listing, check_levels};
use crate::{Error, Place, Shorthand};

/// The parser reads on past what it does not understand, and Python itself will name a real error.
pub fn list(text: &str, listing: &mut Listing) -> Result<(), Error> {
    let invalid = |reason: String| Error::Invalid { format: "Python", reason };
    let mut parser = Parser::new();
    parser.set_language(&tree_sitter_python::LANGUAGE.into()).map_err(|error| invalid(error.to_string()))?;
    let tree = parser.parse(text, None).ok_or_else(|| invalid("it could not be read".to_owned()))?;
    let mut reader = Reader { text, listing };
    // A long sum nests too deeply for recursion.
    let mut waiting = vec![(tree.root_node(), Rc::default())];
    while let Some((node, scope)) = waiting.pop() {
        let scope = reader.read(node, scope)?;
        waiting.extend(parts(node).into_iter().map(|part| (part, Rc::clone(&scope))));
    }
    Ok(())
}

fn parts(node: Node) -> Vec<Node> {
    node.named_children(&mut node.walk()).filter(|part| !part.is_extra()).collect()
}

/// Of a call, each with its value.
fn keyword_arguments(call: Node) -> impl Iterator<Item = (Node, Node)> {
    let arguments = call.child_by_field_name("arguments").map(parts).unwrap_or_default().into_iter();
    arguments
        .filter(|it| it.kind() == "keyword_argument")
        .filter_map(|it| Some((it, it.child_by_field_name("value")?)))
}

struct Reader<'a> {
    text: &'a str,
    listing: &'a mut Listing,
}

impl<'a> Reader<'a> {
    fn spelt(&self, node: Node) -> &'a str {
        &self.text[node.byte_range()]
    }

    fn field(&self, node: Node, name: &str) -> &'a str {
        node.child_by_field_name(name).map_or("", |field| self.spelt(field))
    }

    fn named(&mut self, path: &[String], node: Node) -> Result<Vec<String>, Error> {
        self.listing.within(path, self.field(node, "name"))
    }

    /// Gives the scope of what is inside.
    fn read(&mut self, node: Node, scope: Rc<[String]>) -> Result<Rc<[String]>, Error> {
        let child = |name| node.child_by_field_name(name);
        match node.kind() {
            "function_definition" | "class_definition" => return self.named(&scope, node).map(Rc::from),
            "assignment" if let Some((target, value)) = child("left").zip(child("right")) => {
                self.assign(target, value, &scope, 0)?;
            }
            "default_parameter" | "typed_default_parameter" if let Some(value) = child("value") => {
                let path = self.named(&scope, node)?;
                self.add(path, value, Shorthand::Argument)?;
            }
            "call" => {
                for (argument, value) in keyword_arguments(node) {
                    let callee = self.field(node, "function").rsplit('.').next().unwrap_or_default();
                    let path = self.listing.within(&scope, callee)?;
                    let path = self.named(&path, argument)?;
                    self.add(path, value, Shorthand::Argument)?;
                }
            }
            _ => {}
        }
        Ok(scope)
    }

    fn assign(&mut self, target: Node, value: Node, scope: &[String], level: usize) -> Result<(), Error> {
        check_levels(level)?;
        match (target.kind(), value.kind()) {
            (_, "assignment") if let Some(inner) = value.child_by_field_name("right") => {
                self.assign(target, inner, scope, level + 1)
            }
            ("pattern_list" | "tuple_pattern", "expression_list" | "tuple") => (parts(target).into_iter())
                .zip(parts(value))
                .try_for_each(|(target, value)| self.assign(target, value, scope, level + 1)),
            ("identifier" | "attribute" | "subscript", _) => {
                let name = self.spelt(target).replace('[', ".").replace([']', '"', '\''], "");
                let path = name
                    .split('.')
                    .try_fold(scope.to_vec(), |path, part| self.listing.within(&path, part))?;
                self.add(path, value, Shorthand::Assignment)
            }
            _ => Ok(()),
        }
    }

    fn add(&mut self, path: Vec<String>, value: Node, shorthand: Shorthand) -> Result<(), Error> {
        if shorthand == Shorthand::Assignment {
            self.add_arguments(&path, value)?;
        }
        if value.kind() != "dictionary" {
            return self.place(path, value, Some(shorthand));
        }
        for pair in parts(value) {
            if let Some(value) = pair.child_by_field_name("value") {
                let path = self.listing.within(&path, self.field(pair, "key").trim_matches(['"', '\'']))?;
                self.add(path, value, shorthand)?;
            }
        }
        Ok(())
    }

    /// `config = dict(data=dict(batch=8))` reads as the dictionary that it makes.
    fn add_arguments(&mut self, path: &[String], call: Node) -> Result<(), Error> {
        for (argument, value) in keyword_arguments(call) {
            let path = self.named(path, argument)?;
            self.add_arguments(&path, value)?;
            self.place(path, value, None)?;
        }
        Ok(())
    }

    fn place(&mut self, path: Vec<String>, value: Node, shorthand: Option<Shorthand>) -> Result<(), Error> {
        let text = (value.kind() == "string").then(|| self.spelt(value).trim_matches(['"', '\'']).to_owned());
        self.listing.add(Place { path, range: value.byte_range(), text, shorthand, ..Place::default() })
    }
}
