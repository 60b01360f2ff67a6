//! Times the harness's cases at real shapes, on one thread and every instruction set, and the sampler.

mod sampling;

use std::cell::LazyCell;
use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
use wastenot_harness::kernels::{BEYOND_CACHES, Sizes, cases};

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400))
        .configure_from_args();
    for case in cases(Sizes::Real) {
        // A case that the filter leaves out is never built.
        let mut built = LazyCell::new(|| {
            let mut kernel = case.build();
            kernel.spread(BEYOND_CACHES);
            (kernel.start(), kernel)
        });
        let mut group = criterion.benchmark_group(&case.name);
        group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(case.work as u64));
        for isa in wastenot_io::isa::supported() {
            group.bench_function(isa.set().name(), |bencher| {
                let (out, kernel) = &mut *built;
                bencher.iter(|| kernel.run(isa, black_box(out)));
            });
        }
    }
    sampling::time(&mut criterion);
    criterion.final_summary();
}
