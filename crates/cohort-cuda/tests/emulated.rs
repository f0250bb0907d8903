//! The kernels and their launches against the reference, on the emulated GPU.

use cohort_cuda::{Cuda, Gpu};
use cohort_ops::{
    Activations, Backend, Delta, PAGE_TOKENS, PagedCache, Past, Precision, Qkv, Tree, Words, conformance,
};

fn backend(precision: Precision) -> Cuda {
    cohort_emulator::install(env!("CARGO_TARGET_TMPDIR"));
    let mut gpu = Gpu::open(0, None).unwrap();
    // As many as an H100 has, since they decide into how many parts a long sequence is cut.
    gpu.multiprocessors = gpu.multiprocessors.max(132);
    Cuda::for_checking(&gpu, precision).unwrap()
}

/// Zeros.
fn activations(cuda: &mut Cuda, rows: usize, cols: usize) -> Activations {
    cuda.alloc_activations(rows * cols).unwrap().shaped(0, rows, cols)
}

fn words(cuda: &mut Cuda, values: impl IntoIterator<Item = u32>) -> Words {
    let values = Vec::from_iter(values);
    let view = cuda.alloc_words(values.len()).unwrap();
    cuda.write_words(view, &values);
    view
}

/// Rows that share nothing.
fn chains(cuda: &mut Cuda, count: u32, len: u32) -> Tree {
    Tree {
        branches: words(cuda, (0..count).flat_map(|i| [i * len, (i + 1) * len, 0, 0])),
        subtree_ends: words(cuda, (0..count * len).map(|row| (row / len + 1) * len)),
        positions: words(cuda, (0..count * len).map(|row| row % len)),
    }
}

fn spoil(cuda: &mut Cuda, x: Activations) {
    cuda.write_activations(x, &vec![f32::NAN; x.len()]);
}

fn is_spoilt(cuda: &mut Cuda, x: Activations) -> bool {
    cuda.read_activations(x).unwrap().into_iter().any(f32::is_nan)
}

fn windowed_head(cuda: &mut Cuda, rows: usize) -> Qkv {
    let [q, k, v] = [(); 3].map(|()| activations(cuda, rows, 64));
    Qkv { q, k, v, head_dim: 64, scale: 1.0, window: Some(16), keeps_f32: false }
}

fn conforms(precision: Precision) {
    let agreements = conformance::check(&mut backend(precision)).unwrap();
    agreements.iter().for_each(|agreement| println!("{precision:?}: {agreement}"));
    assert!(agreements.iter().all(conformance::Agreement::holds));
}

#[test]
#[ignore = "needs Linux and g++"]
fn every_operation_conforms_in_bf16() {
    conforms(Precision::Bf16);
}

#[test]
#[ignore = "needs Linux and g++"]
fn every_operation_conforms_in_f32() {
    conforms(Precision::F32);
}

/// A weight of 0 does not hide a NaN, so these show what is never read.
#[test]
#[ignore = "needs Linux and g++"]
fn attention_over_a_tree_skips_what_lies_beyond_its_window() {
    let cuda = &mut backend(Precision::Bf16);
    // The block of rows 192..256 has the end of the first chain and the start of the second.
    let tree = chains(cuda, 2, 200);
    let qkv = windowed_head(cuda, 400);
    let d_qkv = windowed_head(cuda, 400);
    let [out, d_out] = [(); 2].map(|()| activations(cuda, 400, 64));
    let log_sums = cuda.alloc_floats(400).unwrap().shaped(0, 400, 1);

    cuda.tree_attention(qkv, tree, out, log_sums);
    spoil(cuda, d_out.rows(160..200));
    cuda.tree_attention_backward(qkv, tree, out, log_sums, d_out, d_qkv);
    assert!(!is_spoilt(cuda, d_qkv.v.top(128)));
    assert!(is_spoilt(cuda, d_qkv.v.rows(150..151)));

    spoil(cuda, qkv.v.rows(64..160));
    cuda.tree_attention(qkv, tree, out, log_sums);
    assert!(!is_spoilt(cuda, out.rows(192..400)));
    assert!(is_spoilt(cuda, out.rows(170..171)));
}

#[test]
#[ignore = "needs Linux and g++"]
fn attention_over_the_cache_skips_the_pages_before_its_window() {
    let cuda = &mut backend(Precision::Bf16);
    let pages = activations(cuda, 16, 2 * PAGE_TOKENS * 64);
    let tables = words(cuda, 0..16);
    spoil(cuda, pages.top(10));
    for rows in [1, 5] {
        for (position, sees_spoilt_page) in [(175, false), (174, true)] {
            let qkv = windowed_head(cuda, rows);
            let out = activations(cuda, rows, 64);
            let spans = words(cuda, [0, rows as u32, position, 0]);
            cuda.paged_attention(qkv, PagedCache { pages, spans, tables }, out);
            assert_eq!(is_spoilt(cuda, out), sees_spoilt_page, "{rows} rows from position {position}");
        }
    }
}

#[test]
#[ignore = "needs Linux and g++"]
fn a_tree_whose_states_outgrow_the_scratch_is_refused() {
    let cuda = &mut backend(Precision::Bf16);
    let tree = chains(cuda, 2100, 1);
    let [q, k, v, out] = [(); 4].map(|()| activations(cuda, 2100, 128));
    let [a, b] = [(); 2].map(|()| activations(cuda, 2100, 1));
    let decay = cuda.alloc_floats(2).unwrap();
    cuda.delta_rule(Delta { q, k, v, a, b, decay, key_dim: 128 }, Past::Tree(tree), out);
    let cause = cuda.finish().unwrap_err().to_string();
    assert!(cause.contains("2100 tokens in 2100 branches is too large"), "{cause}");
}
