//! Work on many rows, shared among threads.

use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

/// Not worth starting threads for.
const FEW_ITEMS: usize = 64;

/// The results for `items`, in order. A thread makes its own `state`, such as a cache, for each large share that it takes.
pub fn in_parallel<T: Send, S, R: Send>(
    items: impl IntoIterator<Item = T>,
    threads: Option<usize>,
    state: impl Fn() -> S + Send + Sync,
    work: impl Fn(&mut S, T) -> R + Send + Sync,
) -> Vec<R> {
    let items = Vec::from_iter(items);
    let pool = || ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).build().ok();
    // The system may refuse threads, and rayon's global pool would then panic.
    let Some(pool) = (items.len() > FEW_ITEMS).then(pool).flatten() else {
        let mut state = state();
        return items.into_iter().map(|item| work(&mut state, item)).collect();
    };
    let share = items.len() / pool.current_num_threads() / 2;
    pool.install(|| items.into_par_iter().with_min_len(share).map_init(state, work).collect())
}
