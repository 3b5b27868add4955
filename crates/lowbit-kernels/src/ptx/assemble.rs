//! From a kernel to PTX, as CubeCL's CUDA runtime does it, and from there through `ptxas`.

use std::io::Write;
use std::process::{Command, Stdio};
use std::{env, fmt};

use cubecl::cuda::{CudaCompilationOptions, CudaCompiler, CudaRepresentation};
use cubecl::ir::nvidia::SmArch;
use cubecl::{Compiler, CubeKernel, define_kernel};
use cubecl_llvm::nvptx::ptx_version::PtxVersion;

/// The driver decides the version of the PTX, and its own `ptxas` must read that.
fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is set, as by scripts/test-ptx"))
}

/// What one unit of a kernel takes. Local memory is as slow as global memory.
pub struct Usage {
    registers: u32,
    /// Bytes of local memory: arrays that are indexed at run time, and room for spills.
    stack: u32,
    /// Bytes of registers that are stored to local memory.
    spilled: u32,
}

impl Usage {
    /// With `may_spill`, only an array in local memory is a fault.
    pub fn is_acceptable(&self, may_spill: bool) -> bool {
        if self.spilled > 0 { may_spill } else { self.stack == 0 }
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { registers, stack, spilled } = self;
        write!(f, "{registers} registers, {stack} bytes of stack, {spilled} bytes spilled")
    }
}

pub fn assemble(kernel: &dyn CubeKernel, arch: u32) -> Result<Usage, String> {
    let arch = SmArch::new(arch, true);
    let ptx = ptx(kernel, arch)?;

    let ptxas = setting("PTXAS");
    let mut child = Command::new(&ptxas)
        .args(["--verbose", "--gpu-name", &arch.target_cpu(), "--output-file", "/dev/null", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("{ptxas}: {error}"));
    let written = child.stdin.take().unwrap().write_all(&ptx);
    let output = child.wait_with_output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() || written.is_err() {
        return Err(report.into_owned());
    }
    Ok(Usage {
        registers: largest(&report, " registers")?,
        stack: largest(&report, " bytes stack frame")?,
        spilled: largest(&report, " bytes spill stores")?,
    })
}

fn ptx(kernel: &dyn CubeKernel, arch: SmArch) -> Result<Vec<u8>, String> {
    let mut options = CudaCompilationOptions {
        arch: Some(arch),
        ptx_version: PtxVersion::for_driver(setting("PTX_DRIVER").parse().expect("such as 12080")),
        ..Default::default()
    };
    options.cpp.supports_features.grid_constants = true;
    let compiled = define_kernel(kernel)
        .and_then(|definition| CudaCompiler::default().compile(definition, &options))
        .map_err(|error| error.to_string())?;
    let CudaRepresentation::Llvm(module) = compiled else {
        return Err("CubeCL's `cuda-cpp` feature is on, and yields no PTX".into());
    };
    Ok(module.ptx.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0).collect())
}

/// The largest number in front of `unit`. A function that was not inlined has figures of its own.
fn largest(report: &str, unit: &str) -> Result<u32, String> {
    let numbers = report
        .match_indices(unit)
        .filter_map(|(end, _)| report[..end].split_whitespace().next_back()?.parse().ok());
    numbers.max().ok_or_else(|| format!("ptxas did not count{unit}:\n{report}"))
}
