//! Reads call stacks: which line is the user's, and what the job was doing.

use memfit_trace::{Frame, StackId, Stacks};

/// Whose code a frame is in, from the least worth showing to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    /// C++, PyTorch, Python's own library, generated code and memfit's probe.
    Machinery,
    Library,
    User,
}

/// Where a stack has signs of several, the last of these counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Activity {
    /// No frame says anything, as on the autograd thread where only Python frames were recorded.
    Unknown,
    Other,
    /// Some `__init__`. With no other sign, it is taken for a model's.
    Constructor,
    Data,
    Forward,
    ModelSetup,
    OptimizerSetup,
    Optimizer,
    Backward,
    /// A library's scratch space, kept for good.
    Workspace,
}

/// Parts of PyTorch's package, which tell it from a user's folder that is also named `torch`.
const TORCH_PARTS: &[&str] = &[
    "_",
    "amp/",
    "autograd/",
    "cuda/",
    "distributed/",
    "functional.py",
    "fx/",
    "jit/",
    "nn/",
    "optim/",
    "overrides.py",
    "serialization.py",
    "storage.py",
    "utils/",
];
const NATIVE_ENDINGS: &[&str] = &[".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".so", ".S", ".in", "??"];

fn owner(path: &str, line: u32) -> Owner {
    let installed = ["site-packages/", "dist-packages/"].iter().find_map(|folder| path.rsplit_once(folder));
    let in_torch = match installed {
        Some((_, package)) => package.starts_with("torch/"),
        None => (path.rsplit_once("/torch/").map(|(_, part)| part).or(path.strip_prefix("torch/")))
            .is_some_and(|part| TORCH_PARTS.iter().any(|known| part.starts_with(known))),
    };
    let native = line == 0 || path.is_empty() || NATIVE_ENDINGS.iter().any(|ending| path.ends_with(ending));
    let standard = installed.is_none() && (path.contains("/lib/python3") || path.contains("/Lib/"));
    let generated = ["<frozen", "<eval_with_key", "/torchinductor_"].iter().any(|mark| path.contains(mark));
    let launcher = path.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['.', '/']));
    // A dry run loads the probe from a copy in its scratch folder.
    let probe =
        path.contains("memfit/_probe/") || (path.contains("/memfit-") && path.contains("/shared/probe/"));
    if native || in_torch || standard || generated || launcher || probe {
        Owner::Machinery
    } else if installed.is_some() || path == "<string>" {
        Owner::Library
    } else {
        Owner::User
    }
}

fn activity(path: &str, function: &str, owner: Owner) -> Activity {
    let named = |parts: &[&str]| parts.iter().any(|part| function.contains(part));
    let file = path.rsplit('/').next().unwrap_or(path);
    let in_optimizer = path.contains("torch/optim/")
        || ["optim.", "optimizer", "adam"].iter().any(|part| file.contains(part));
    let in_modules = path.contains("torch/nn/modules/");
    match function {
        _ if named(&["getNewWorkspace", "getCurrentCUDABlasHandle", "getCUDABlasLtWorkspace"]) => {
            Activity::Workspace
        }
        "backward" | "_engine_run_backward" => Activity::Backward,
        _ if named(&["autograd::Engine::", "PythonEngine::"]) => Activity::Backward,
        "step" | "_init_group" if in_optimizer || file.contains("optim") => Activity::Optimizer,
        "wrapper" | "_use_grad" if path.contains("torch/optim/") => Activity::Optimizer,
        "__init__" | "load_state_dict" if in_optimizer => Activity::OptimizerSetup,
        "_apply" | "__init__" if in_modules => Activity::ModelSetup,
        "from_pretrained" | "_load_pretrained_model" | "set_module_tensor_to_device" => Activity::ModelSetup,
        "__init__" if file.contains("data") => Activity::Data,
        "__init__" => Activity::Constructor,
        "forward" | "_call_impl" => Activity::Forward,
        _ if path.ends_with("torch/nn/functional.py") => Activity::Forward,
        _ if path.contains("torch/utils/data/")
            || named(&["batch_to_device", "send_to_device", "_prepare_input", "get_batch", "collate"]) =>
        {
            Activity::Data
        }
        _ if owner == Owner::Machinery => Activity::Unknown,
        _ => Activity::Other,
    }
}

/// A step that is given a closure runs the model inside it, so there the inner frame counts.
fn activity_of_stack(innermost_first: impl Iterator<Item = Activity>) -> Activity {
    let activity = innermost_first.fold(Activity::Unknown, |inner, outer| match (inner, outer) {
        (Activity::Forward | Activity::Data, Activity::Optimizer) => inner,
        _ => inner.max(outer),
    });
    if activity == Activity::Constructor { Activity::ModelSetup } else { activity }
}

/// The user's innermost line. An installed tool has none, or only a call of its `main`, and then it is the tool's.
fn line_to_show<'a>(innermost_first: impl Iterator<Item = (&'a Frame, Owner)>) -> Option<&'a Frame> {
    let mut frames: Vec<_> = innermost_first.filter(|(_, owner)| *owner > Owner::Machinery).collect();
    if let [.., (main, Owner::Library), (script, Owner::User)] = frames[..]
        && script.function == "<module>"
        && main.function.ends_with("main")
    {
        frames.pop();
    }
    let package = |frame: &'a Frame| frame.file.rsplit_once("-packages")?.1.split(['/', '\\']).nth(1);
    let tool = frames.last().map(|(outermost, _)| package(outermost));
    let of_user = frames.iter().find(|(_, owner)| *owner == Owner::User);
    of_user.or_else(|| frames.iter().find(|(frame, _)| Some(package(frame)) == tool)).map(|(frame, _)| *frame)
}

/// What each stack of a trace means.
pub(crate) struct Sites<'a> {
    lines: Vec<Option<&'a Frame>>,
    activities: Vec<Activity>,
    /// By frame: it is the user's, or of a library other than PyTorch.
    telling: Vec<bool>,
}

impl<'a> Sites<'a> {
    pub fn new(stacks: &'a Stacks) -> Self {
        let frames: Vec<(&Frame, Owner, Activity)> = (stacks.frames())
            .map(|frame| {
                let path = frame.file.replace('\\', "/");
                let owner = owner(&path, frame.line);
                (frame, owner, activity(&path, &frame.function, owner))
            })
            .collect();
        let (lines, activities) = (stacks.iter())
            .map(|stack| {
                let stack = stack.iter().map(|frame| &frames[*frame as usize]);
                let line = line_to_show(stack.clone().map(|(frame, owner, _)| (*frame, *owner)));
                (line, activity_of_stack(stack.map(|(.., activity)| *activity)))
            })
            .unzip();
        Self {
            lines,
            activities,
            telling: frames.iter().map(|(_, owner, _)| *owner > Owner::Machinery).collect(),
        }
    }

    pub fn line(&self, stack: StackId) -> Option<&'a Frame> {
        self.lines[stack as usize]
    }

    pub fn is_telling(&self, frame: u32) -> bool {
        self.telling[frame as usize]
    }

    pub fn activity(&self, stack: StackId) -> Activity {
        self.activities[stack as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(files: &[&str]) -> Option<String> {
        let mut stacks = Stacks::default();
        let stack = stacks.intern(files.iter().map(|file| Frame {
            file: (*file).into(),
            line: 7,
            function: "f".into(),
        }));
        Sites::new(&stacks).line(stack).map(|frame| frame.file.clone())
    }

    #[test]
    fn the_line_is_the_users_innermost() {
        let machinery = [
            "CUDACachingAllocator.cpp",
            "/env/lib/python3.12/site-packages/torch/nn/functional.py",
            r"C:\Users\me\env\Lib\site-packages\torch\nn\modules\module.py",
            r"C:\Python311\Lib\contextlib.py",
            "/usr/lib/python3.10/runpy.py",
            "/src/pytorch/torch/optim/adam.py",
            "/tmp/torchinductor_me/ab/cabc.py",
            "/env/bin/yolo",
            "/tmp/memfit-YSbwML/shared/probe/values/operators.py",
        ];
        let library = "/env/lib/python3.12/site-packages/timm/models/vit.py";
        assert_eq!(chosen(&machinery), None);
        assert_eq!(chosen(&[&machinery[..], &[library]].concat()).as_deref(), Some(library));
        for own in ["train.py", "/home/me/torch/train.py", r"D:\work\train.py", "<ipython-input-3-ab>"] {
            assert_eq!(chosen(&[&machinery[..], &[library, own, "main.py"]].concat()).as_deref(), Some(own));
        }
    }
}
