//! `cohort doctor`

use std::path::PathBuf;

use cohort_cpu::{Cpu, Isa};
use cohort_cuda::{Absence, Cuda, Gpu};
use cohort_ops::conformance::{self, Agreement};
use cohort_ops::timing::{self, Shape, Timing, Work};
use cohort_ops::{Backend, Precision};

use crate::model::cores;
use crate::support::console::print;
use crate::support::error::{Error, Result};
use crate::support::figures::counted;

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
    let isa = Isa::choose()?;
    let threads = cores();
    print(&format!("CPU: {} with {}\n", counted(threads, "thread"), isa.name()))?;
    let cpu = |precision| Cpu::with_isa(precision, threads, isa);
    let checked = check(&|precision| Ok(Box::new(cpu(precision))));
    let time = |()| {
        let limits = |cpu: &mut Cpu| Ok(Limits { flops: Some(cpu.peak()), bandwidth: cpu.bandwidth()? });
        args.time(cpu(Precision::Bf16), Shape::FOR_CPU, limits)
    };
    let mut faults = Vec::from_iter(checked.and_then(time).err());

    for index in 0..Gpu::count().unwrap_or(1) {
        match Gpu::open(index, args.python.as_deref()) {
            Ok(gpu) => {
                print(&describe(index, &gpu))?;
                let checked = check(&|precision| Ok(Box::new(Cuda::for_checking(&gpu, precision)?)));
                let time = |()| {
                    let limits = |_: &mut Cuda| Ok(Limits { flops: None, bandwidth: gpu.bandwidth });
                    args.time(Cuda::new(&gpu, Precision::Bf16)?, Shape::FOR_GPU, limits)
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
    fn time<B: Backend>(
        &self,
        mut backend: B,
        shape: Shape,
        limits: impl Fn(&mut B) -> Result<Limits>,
    ) -> Result<()> {
        if self.no_timing {
            return Ok(());
        }
        print(&format!("  in bf16, at the shapes of {}:\n", shape.name))?;
        let limits = limits(&mut backend)?;
        print(&table(&timing::measure(&mut backend, shape)?, limits))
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

/// Each for one second. A CPU's are measured. A GPU states only its bandwidth.
struct Limits {
    flops: Option<f64>,
    bandwidth: f64,
}

fn table(timings: &[Timing], Limits { flops, bandwidth }: Limits) -> String {
    let flops_of = |timing: &Timing| match timing.work {
        Work::Flops(count) => count as f64 / timing.seconds,
        Work::Bytes(_) => 0.0,
    };
    let fastest = timings.iter().map(flops_of).fold(0.0, f64::max);
    let arithmetic = flops.map_or((fastest, "the fastest product"), |peak| (peak, "the peak"));
    let line = |Timing { operation, work, seconds }: &Timing| {
        let (count, unit, (limit, name)) = match *work {
            Work::Flops(count) => (count, "GFLOP/s", arithmetic),
            Work::Bytes(count) => (count, "GB/s", (bandwidth, "the memory's bandwidth")),
        };
        let milliseconds = 1e3 * seconds;
        let rate = count as f64 / seconds;
        let share = 100.0 * rate / limit;
        format!("    {operation:32}{milliseconds:9.3} ms{:9.1} {unit:8}{share:4.0}% of {name}\n", rate / 1e9)
    };
    let measured = flops
        .map(|peak| format!("    peak: {:.0} GFLOP/s; memory: {:.1} GB/s\n", peak / 1e9, bandwidth / 1e9));
    measured.into_iter().chain(timings.iter().map(line)).collect()
}
