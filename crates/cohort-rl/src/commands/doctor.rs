//! `cohort doctor`

use std::path::PathBuf;

use cohort_cpu::{Cpu, Isa};
use cohort_cuda::{Absence, Cuda, Gpu};
use cohort_ops::conformance::{self, Agreement};
use cohort_ops::timing::{self, Shape, Timing, Work};
use cohort_ops::{Backend, Precision};

use super::print;
use crate::device::cores;
use crate::error::{Error, Result};
use crate::figures::counted;

#[derive(clap::Args)]
pub struct Args {
    /// The interpreter whose packages hold NVIDIA's libraries
    #[arg(long)]
    python: Option<PathBuf>,
    /// Check the arithmetic, and time nothing
    #[arg(long)]
    no_timing: bool,
}

pub fn run(args: Args) -> Result<()> {
    let (isa, threads) = (Isa::choose()?, cores());
    print(&format!("CPU: {} with {}\n", counted(threads, "thread"), isa.name()))?;
    let cpu = |precision| Cpu::with_isa(precision, threads, isa);
    let checked = check(&|precision| Ok(Box::new(cpu(precision))));
    let mut faults = Vec::from_iter(
        checked.and_then(|()| args.time(&mut cpu(Precision::Bf16), Shape::FOR_CPU, None)).err(),
    );

    for index in 0..Gpu::count().unwrap_or(1) {
        match Gpu::open(index, args.python.as_deref()) {
            Ok(gpu) => {
                print(&describe(index, &gpu))?;
                let checked = check(&|precision| Ok(Box::new(Cuda::for_checking(&gpu, precision)?)));
                let time = |()| {
                    args.time(&mut Cuda::new(&gpu, Precision::Bf16)?, Shape::FOR_GPU, Some(gpu.bandwidth))
                };
                faults.extend(checked.and_then(time).err());
            }
            Err(Absence::NoGpu(cause)) => print(&format!("\nGPU: none, as {cause}\n"))?,
            Err(Absence::Unusable(cause)) => {
                print(&format!("\nGPU {index}: cannot be used: {cause}\n"))?;
                faults.push(Error::failure(cause));
            }
        }
    }
    faults.into_iter().next().map_or(Ok(()), Err)
}

fn check(start: &dyn Fn(Precision) -> Result<Box<dyn Backend>>) -> Result<()> {
    for (name, precision) in [("bf16", Precision::Bf16), ("f32", Precision::F32)] {
        let agreements = conformance::check(&mut *start(precision)?)?;
        let wrong: Vec<String> = agreements.iter().filter(|a| !a.holds()).map(Agreement::to_string).collect();
        if !wrong.is_empty() {
            print(&format!("  {name}: WRONG\n    {}\n", wrong.join("\n    ")))?;
            return Err(Error::failure(format!("in {name}, {}; do not train on that device", wrong[0])));
        }
        let worst =
            agreements.iter().max_by(|a, b| a.share().total_cmp(&b.share())).expect("there are operations");
        let count = agreements.len();
        print(&format!("  {name}: all {count} operations match the reference. At worst, {worst}\n"))?;
    }
    Ok(())
}

impl Args {
    fn time(&self, backend: &mut dyn Backend, shape: Shape, bandwidth: Option<f64>) -> Result<()> {
        if self.no_timing {
            return Ok(());
        }
        print(&format!("  in bf16, at the shapes of {}:\n", shape.name))?;
        print(&table(&timing::measure(backend, shape)?, bandwidth))
    }
}

fn describe(index: usize, gpu: &Gpu) -> String {
    format!(
        "\nGPU {index}: {}, compute capability {}, {} multiprocessors, {:.1} of {:.1} GB free, {:.0} GB/s\n  \
         driver for CUDA {}\n  NVRTC {}: {}\n  cuBLAS {}: {}\n",
        gpu.name,
        gpu.capability,
        gpu.multiprocessors,
        gpu.free_bytes as f64 / 1e9,
        gpu.total_bytes as f64 / 1e9,
        gpu.bandwidth / 1e9,
        gpu.driver,
        gpu.nvrtc.version,
        gpu.nvrtc.path.display(),
        gpu.cublas.version,
        gpu.cublas.path.display(),
    )
}

/// A GPU states its bandwidth. No device states its rate of arithmetic, so the fastest product stands for that.
fn table(timings: &[Timing], bandwidth: Option<f64>) -> String {
    let rate = |timing: &Timing| match timing.work {
        Work::Flops(count) => ("GFLOP/s", count as f64 / timing.seconds),
        Work::Bytes(count) => ("GB/s", count as f64 / timing.seconds),
    };
    let line = |timing: &Timing| {
        let (unit, own) = rate(timing);
        let best =
            timings.iter().map(rate).filter(|other| other.0 == unit).map(|other| other.1).fold(0.0, f64::max);
        let (limit, name) = match (timing.work, bandwidth) {
            (Work::Flops(_), _) => (best, "the fastest product"),
            (Work::Bytes(_), Some(bandwidth)) => (bandwidth, "the memory's bandwidth"),
            (Work::Bytes(_), None) => (best, "the fastest reading"),
        };
        let (operation, milliseconds, share) = (&timing.operation, 1e3 * timing.seconds, 100.0 * own / limit);
        format!("    {operation:24}{milliseconds:9.3} ms{:9.0} {unit:8}{share:4.0}% of {name}\n", own / 1e9)
    };
    timings.iter().map(line).collect()
}
