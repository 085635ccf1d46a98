//! Modules' variables. XLA keeps a program's constants in them, and checks their sizes.

use std::collections::HashMap;
use std::ffi::c_char;

use super::memory::{cuMemAlloc_v2, cuMemFree_v2};
use crate::abi::{Handle, In, Out, new_handle};
use crate::libraries::{change, forget, load, store};
use crate::status::{NOT_FOUND, Result, Status};

const SYMBOL_TABLE: u32 = 2;
/// ELF's own type for a variable, and the one that NVIDIA's tools list as `STT_CUDA_OBJECT`.
const VARIABLE_TYPES: [u8; 2] = [1, 13];

/// Each variable's size, and its address once it has been asked for.
#[derive(Clone, Default)]
struct Variables(HashMap<String, (usize, Option<usize>)>);

/// Reads a cubin's symbols, which are plain ELF. PTX text and fat binaries give none.
fn variables_of(image: In<u8>) -> Result<Variables> {
    let mut variables = Variables::default();
    // Byte by byte, since a text may be shorter than the mark.
    if !b"\x7fELF\x02".iter().enumerate().all(|(at, byte)| image.offset(at).get() == Ok(*byte)) {
        return Ok(variables);
    }
    let sections = image.offset(image.offset(40).cast().get()?);
    let section = |index: u32| sections.offset(index as usize * size_of::<libc::Elf64_Shdr>());
    for index in 0..image.offset(60).cast::<u16>().get()? {
        let table: libc::Elf64_Shdr = section(index.into()).cast().get()?;
        if table.sh_type != SYMBOL_TABLE {
            continue;
        }
        let names = image.offset(section(table.sh_link).cast::<libc::Elf64_Shdr>().get()?.sh_offset as usize);
        let count = table.sh_size as usize / size_of::<libc::Elf64_Sym>();
        for symbol in image.offset(table.sh_offset as usize).cast::<libc::Elf64_Sym>().get_all(count)? {
            if VARIABLE_TYPES.contains(&(symbol.st_info & 0xf)) {
                let name = names.offset(symbol.st_name as usize).cast().text()?;
                variables.0.insert(name, (symbol.st_size as usize, None));
            }
        }
    }
    Ok(variables)
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(module: Out<Handle>, image: In<u8>) -> Status {
    let handle = new_handle();
    module.set(handle)?;
    store(handle, variables_of(image)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetGlobal_v2(
    address: Out<usize>,
    size: Out<usize>,
    module: Handle,
    name: In<c_char>,
) -> Status {
    let name = name.text()?;
    let known = change(module, |variables: &mut Variables| variables.0.get(&name).copied());
    let (bytes, placed) = known.ok().flatten().ok_or(NOT_FOUND)?;
    let start = placed.map_or_else(|| Out::capture(|start| cuMemAlloc_v2(start, bytes.max(1))), Ok)?;
    change(module, |variables: &mut Variables| variables.0.insert(name, (bytes, Some(start))))?;
    address.offer(start);
    size.offer(bytes);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    for start in load::<Variables>(module).unwrap_or_default().0.values().filter_map(|variable| variable.1) {
        // It is gone already if its context was reset.
        let _ = cuMemFree_v2(start);
    }
    forget(module)
}
