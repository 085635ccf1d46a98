//! A digest of all that can be reached from some Python objects, taken before each call of a model.
//!
//! Containers count whole. Of any other object only the fields count whose names the job's code mentions, so a
//! trainer that a model refers to and never reads does not. The probe's `calls/reach.py` collects those names,
//! and says how each type is read.

use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::{FixedState, FoldHasher};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PySet, PyString, PyTuple};

const DEEPEST: u32 = 200;
/// A model of 70 billion weights has about 20,000.
const MOST_OBJECTS: usize = 500_000;
/// Of a container that is too long to read whole, this many items at each end stand for it.
const ENDS: usize = 8;

/// Of all but the modules' weights, and of those. A sharded model's call gathers them, and its backward pass
/// shards them again.
type Digests = (u64, u64);

/// How the values of one type are read.
enum Reader {
    Tensor,
    Hash,
    /// Whether its named fields count, and what gives any further values that it holds.
    Object(bool, Option<Py<PyAny>>),
}

#[pyclass]
pub struct Reach {
    names: Py<PySet>,
    reader_of: Py<PyAny>,
    most_items: usize,
    /// By the type's address. The type is kept, so that no other takes that address.
    readers: HashMap<usize, (Py<PyAny>, Reader)>,
    /// By the address of an object's dictionary, its type and its count of fields.
    named_fields: HashMap<[usize; 3], Arc<[Py<PyAny>]>>,
}

#[pymethods]
impl Reach {
    /// `reader_of(type)` gives "tensor", "hash", or a pair as in `Reader::Object`. It may add to `names`.
    #[new]
    fn new(names: Py<PySet>, reader_of: Py<PyAny>, most_items: usize) -> Self {
        Self { names, reader_of, most_items, readers: HashMap::default(), named_fields: HashMap::default() }
    }

    /// The digest, or `None` if there is too much to read, and the tensors that were met. Those of `arguments`
    /// come first, and the last result is their count.
    fn digest<'py>(
        &mut self,
        arguments: &Bound<'py, PyAny>,
        state: &Bound<'py, PyAny>,
    ) -> PyResult<(Option<Digests>, Vec<Bound<'py, PyAny>>, usize)> {
        let names = self.names.bind(state.py()).clone();
        if self.named_fields.len() > MOST_OBJECTS {
            self.named_fields.clear();
        }
        loop {
            let known_names = names.len();
            let mut walk = Walk {
                reach: self,
                names: &names,
                hasher: FixedState::with_seed(0).build_hasher(),
                of_weights: FixedState::with_seed(1).build_hasher(),
                visited: HashMap::with_capacity_and_hasher(1024, foldhash::fast::RandomState::default()),
                tensors: Vec::new(),
                is_argument: true,
                is_whole: true,
                is_stale: false,
            };
            walk.add(arguments, 0)?;
            let of_arguments = walk.tensors.len();
            walk.is_argument = false;
            walk.add(state, 0)?;
            // Code that was met on the way may read fields that had been passed over.
            if names.len() == known_names && !walk.is_stale {
                return Ok((
                    walk.is_whole.then(|| (walk.hasher.finish(), walk.of_weights.finish())),
                    walk.tensors,
                    of_arguments,
                ));
            }
            self.named_fields.clear();
        }
    }
}

struct Walk<'a, 'py> {
    reach: &'a mut Reach,
    names: &'a Bound<'py, PySet>,
    hasher: FoldHasher<'static>,
    of_weights: FoldHasher<'static>,
    /// What was visited stays alive, so that a later value is not taken for it.
    visited: HashMap<usize, Bound<'py, PyAny>>,
    tensors: Vec<Bound<'py, PyAny>>,
    is_argument: bool,
    is_whole: bool,
    is_stale: bool,
}

impl<'py> Walk<'_, 'py> {
    fn add(&mut self, value: &Bound<'py, PyAny>, depth: u32) -> PyResult<()> {
        let class = value.get_type_ptr() as usize;
        self.hasher.write_usize(class);
        if value.is_none() {
            return Ok(());
        }
        if value.is_instance_of::<PyInt>()
            || value.is_exact_instance_of::<PyString>()
            || value.is_exact_instance_of::<PyFloat>()
        {
            return self.add_hash(value);
        }
        if depth > DEEPEST || self.visited.len() > MOST_OBJECTS {
            self.is_whole = false;
            return Ok(());
        }
        if let Ok(tuple) = value.cast::<PyTuple>() {
            return self.add_items(tuple.len(), |place| tuple.get_item(place), depth);
        }
        let dict = value.cast::<PyDict>().ok();
        // Most are a module's tables of hooks.
        if dict.is_some_and(PyDictMethods::is_empty) && !self.has_fields(class) {
            return Ok(());
        }
        if !self.reach.readers.contains_key(&class) {
            self.learn(class, value)?;
        }
        let (has_fields, parts) = match &self.reach.readers[&class].1 {
            Reader::Tensor => return self.add_tensor(value),
            Reader::Hash => return self.add_hash(value),
            Reader::Object(has_fields, parts) => {
                (*has_fields, parts.as_ref().map(|it| it.bind(value.py()).clone()))
            }
        };
        if self.visited.insert(value.as_ptr() as usize, value.clone()).is_some() {
            return Ok(());
        }
        if let Some(dict) = dict {
            self.hasher.write_usize(dict.len());
            let count = if dict.len() <= self.reach.most_items { dict.len() } else { 2 * ENDS };
            // Collected first, since a reader may run code that changes the dictionary.
            for (key, item) in dict.iter().take(count).collect::<Vec<_>>() {
                self.add_hash(&key)?;
                self.add(&item, depth + 1)?;
            }
        } else if let Ok(list) = value.cast::<PyList>() {
            self.add_items(list.len(), |place| list.get_item(place), depth)?;
        }
        if has_fields {
            self.add_fields(value, depth)?;
        }
        parts.map_or(Ok(()), |parts| self.add(&parts.call1((value,))?, depth + 1))
    }

    fn has_fields(&self, class: usize) -> bool {
        !matches!(self.reach.readers.get(&class), Some((_, Reader::Object(false, None))))
    }

    fn learn(&mut self, class: usize, value: &Bound<'py, PyAny>) -> PyResult<()> {
        let answer = self.reach.reader_of.bind(value.py()).call1((value.get_type(),))?;
        let reader = match answer.extract::<String>() {
            Ok(word) if word == "tensor" => Reader::Tensor,
            Ok(_) => Reader::Hash,
            Err(_) => answer.extract().map(|(has_fields, parts)| Reader::Object(has_fields, parts))?,
        };
        self.reach.readers.insert(class, (value.get_type().into_any().unbind(), reader));
        Ok(())
    }

    fn add_hash(&mut self, value: &Bound<'py, PyAny>) -> PyResult<()> {
        // Python gives -1 the hash of -2.
        let number = value.is_exact_instance_of::<PyInt>().then(|| value.extract().ok()).flatten();
        self.hasher.write_isize(number.map_or_else(|| value.hash(), Ok)?);
        Ok(())
    }

    fn add_items(
        &mut self,
        count: usize,
        item: impl Fn(usize) -> PyResult<Bound<'py, PyAny>>,
        depth: u32,
    ) -> PyResult<()> {
        self.hasher.write_usize(count);
        let ends = if count <= self.reach.most_items { count } else { ENDS };
        (0..ends)
            .chain(ends.max(count - ends)..count)
            .try_for_each(|place| self.add(&item(place)?, depth + 1))
    }

    fn add_fields(&mut self, value: &Bound<'py, PyAny>, depth: u32) -> PyResult<()> {
        let fields = value.getattr(intern!(value.py(), "__dict__")).ok();
        let Some(fields) = fields.and_then(|it| it.cast_into::<PyDict>().ok()) else { return Ok(()) };
        let place = [fields.as_ptr() as usize, value.get_type_ptr() as usize, fields.len()];
        let known = self.reach.named_fields.get(&place).cloned();
        let names = known.unwrap_or_else(|| {
            let names = fields.keys().into_iter().filter(|name| self.names.contains(name).unwrap_or(false));
            Arc::clone(self.reach.named_fields.entry(place).or_insert(names.map(Bound::unbind).collect()))
        });
        self.hasher.write_usize(names.len());
        for name in names.iter() {
            if let Some(field) = fields.get_item(name)? {
                let are_weights = name.is(intern!(value.py(), "_parameters"));
                self.swap_hashers_if(are_weights);
                self.add(&field, depth + 1)?;
                self.swap_hashers_if(are_weights);
            } else {
                // One field has taken another's place, so the list is made again.
                self.reach.named_fields.remove(&place);
                self.is_stale = true;
            }
        }
        Ok(())
    }

    fn swap_hashers_if(&mut self, is_due: bool) {
        if is_due {
            std::mem::swap(&mut self.hasher, &mut self.of_weights);
        }
    }

    /// Its values count only where a call has read them, which the probe's `values/reads.py` sees to.
    fn add_tensor(&mut self, tensor: &Bound<'py, PyAny>) -> PyResult<()> {
        let py = tensor.py();
        self.add_hash(&tensor.getattr(intern!(py, "requires_grad"))?)?;
        // A model's many tensors get the cheaper look. Sparse and nested ones lack one figure or another.
        let size = if self.is_argument {
            self.add_hash(&tensor.getattr(intern!(py, "is_cuda"))?)?;
            self.add_hash(&tensor.getattr(intern!(py, "dtype"))?)?;
            tensor.call_method0(intern!(py, "stride")).and_then(|strides| self.add_hash(&strides)).ok();
            tensor.getattr(intern!(py, "shape"))
        } else {
            tensor.getattr(intern!(py, "nbytes"))
        };
        if size.and_then(|size| self.add_hash(&size)).is_err() {
            self.add_hash(&tensor.call_method0(intern!(py, "numel"))?)?;
        }
        self.tensors.push(tensor.clone());
        Ok(())
    }
}
