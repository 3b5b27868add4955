//! The driver's modules and launches. A module has one kernel, and both have one handle.

use std::ffi::{CStr, c_char};
use std::io::Write;
use std::process::Command;
use std::slice;

use super::{Out, Status, call};
use crate::Outcome;
use crate::card::{DRIVER, newest_ptx};
use crate::device::{Device, Handle};
use crate::ptx::{Kernel, Launch};

const MAX_DYNAMIC_SHARED_SIZE: u32 = 8;

/// Has the assembler in `SIMULATED_CUDA_PTXAS` judge the text, as the driver's own would: it knows
/// which card and which version has which instruction.
fn assemble(text: &str, target: &str) -> Outcome {
    let Some(ptxas) = std::env::var_os("SIMULATED_CUDA_PTXAS") else { return Ok(()) };
    let run = || {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(text.as_bytes())?;
        let flags = ["-O0", "--gpu-name", target, "--output-file", "/dev/null"];
        Command::new(&ptxas).args(flags).arg(file.path()).output()
    };
    let output = run().map_err(|error| format!("{}: {error}", ptxas.display()))?;
    require!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) -> Status {
    call("cuModuleLoadData", || {
        // SAFETY: PTX comes as a C string.
        let text = unsafe { CStr::from_ptr(image) }.to_str().map_err(|_| "that is no PTX")?;
        let (mut device, kernel) = (Device::current()?, Kernel::new(text)?);
        let Kernel { name, version, target, .. } = &kernel;
        require!(
            *version <= newest_ptx(*DRIVER),
            "{name} is PTX {version}, too new for the driver"
        );
        // Code for `sm_90a` runs on that capability alone.
        let (own, number) = (device.card.capability, target.trim_start_matches("sm_"));
        let runs = number == format!("{own}a") || number.parse().is_ok_and(|it: u32| it <= own);
        require!(runs, "{name} is for {target}, and the card is sm_{own}");
        assemble(text, target)?;
        module.write(device.handle(device.kernels.len()));
        device.kernels.push(kernel);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Status {
    call("cuModuleGetFunction", || {
        // SAFETY: the name is a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        require!(module.owner()?.kernels[module.index()].name == name, "there is no {name}");
        Ok(function.write(module))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: u32) -> Status {
    call("cuFuncSetAttribute", || {
        require!(attribute == MAX_DYNAMIC_SHARED_SIZE, "attribute {attribute} is not simulated");
        let (mut device, bytes) = (function.owner()?, value as usize);
        require!(bytes <= device.card.shared, "the card has no {bytes} bytes of shared memory");
        device.kernels[function.index()].most_shared = bytes;
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: usize,
) -> Status {
    call("cuLaunchKernel", || {
        require!(extra == 0, "arguments in one buffer are not simulated");
        let mut device = Device::current()?;
        let index = device.index_of(function)?;
        let (name, mut parameters) = (device.kernels[index].name.clone(), Vec::new());
        for (place, range) in device.kernels[index].parameters.iter().enumerate() {
            parameters.resize(range.start, 0);
            // SAFETY: there is a pointer for each parameter, to a value of its size.
            parameters.extend(unsafe { slice::from_raw_parts(*arguments.add(place), range.len()) });
        }
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let launch = Launch { grid, block, shared: shared as usize, parameters };
        *device.counts.launches.entry(name.clone()).or_default() += 1;
        let outcome = device.queue(
            stream,
            &name,
            move |Device { kernels, memory, spares, counts, .. }| {
                counts.instructions += kernels[index].run(&launch, memory, spares)?;
                Ok(())
            },
        );
        outcome.map_err(|fault| format!("{name}: {fault}"))
    })
}
