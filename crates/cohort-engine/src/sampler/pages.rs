//! Which tokens each page of the KV cache holds. The pages form a tree, so that equal prefixes are found and shared.
//!
//! A sequence holds every page on its path and appends only to one that it took itself. A page that nobody holds
//! keeps its tokens until it is needed for others.

use std::collections::BTreeMap;

use cohort_ops::PAGE_TOKENS;

pub type PageId = u32;

#[derive(Clone, Default)]
struct Page {
    /// Computed, or to be computed by the pass that is being planned.
    tokens: Vec<u32>,
    /// The pass that appended to it last, and how many tokens it had before that.
    written: (u64, usize),
    parent: Option<PageId>,
    children: Vec<PageId>,
    holders: usize,
    /// Its key in `idle`, while it has no holders.
    released: u64,
}

pub struct Pages {
    pages: Vec<Page>,
    roots: Vec<PageId>,
    /// Longest unused first. A page is released after its descendants, so the first never has any.
    idle: BTreeMap<u64, PageId>,
    releases: u64,
    pass: u64,
}

/// The longest start of a sequence that the cache has.
#[derive(Default)]
pub struct Prefix {
    pub whole: Vec<PageId>,
    /// A page that goes on from those, and how many of its tokens match.
    pub partial: Option<(PageId, usize)>,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self {
            pages: (0..count as u64).map(|released| Page { released, ..Page::default() }).collect(),
            roots: Vec::new(),
            idle: (0..count as PageId).map(|page| (page.into(), page)).collect(),
            releases: count as u64,
            pass: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.pages.len()
    }

    pub fn available(&self) -> usize {
        self.idle.len()
    }

    pub fn is_held(&self, page: PageId) -> bool {
        self.pages[page as usize].holders > 0
    }

    pub fn begin_pass(&mut self) {
        self.pass += 1;
    }

    /// Whether the pass that is being planned writes one of the page's first `len` tokens, which then cannot be copied yet.
    pub fn is_pending(&self, page: PageId, len: usize) -> bool {
        let (pass, computed) = self.pages[page as usize].written;
        pass == self.pass && len > computed
    }

    pub fn find(&self, tokens: &[u32]) -> Prefix {
        let mut whole = Vec::new();
        let mut candidates = &self.roots;
        for wanted in tokens.chunks(PAGE_TOKENS) {
            let matching = |page: PageId| {
                self.pages[page as usize].tokens.iter().zip(wanted).take_while(|(a, b)| a == b).count()
            };
            let matches = candidates.iter().map(|&page| (page, matching(page)));
            match matches.max_by_key(|&(page, len)| (len, !self.is_pending(page, len))) {
                Some((page, PAGE_TOKENS)) => {
                    whole.push(page);
                    candidates = &self.pages[page as usize].children;
                }
                partial => return Prefix { whole, partial: partial.filter(|&(_, len)| len > 0) },
            }
        }
        Prefix { whole, partial: None }
    }

    /// All of `tokens` as a prefix, if the whole pages of a `path` that once held them still do. The rest may be in any
    /// page that goes on from those.
    pub fn find_along(&self, path: &[PageId], tokens: &[u32]) -> Option<Prefix> {
        let (whole, rest) = tokens.as_chunks::<PAGE_TOKENS>();
        let mut candidates = &self.roots;
        for (id, wanted) in path.iter().zip(whole) {
            let page = &self.pages[*id as usize];
            if !candidates.contains(id) || page.tokens != wanted {
                return None;
            }
            candidates = &page.children;
        }
        let holding_rest =
            candidates.iter().filter(|&&page| self.pages[page as usize].tokens.starts_with(rest));
        let partial = match rest.len() {
            0 => None,
            len => Some((*holding_rest.min_by_key(|&&page| self.is_pending(page, len))?, len)),
        };
        Some(Prefix { whole: path[..whole.len()].to_vec(), partial })
    }

    pub fn hold(&mut self, page: PageId) {
        let page = &mut self.pages[page as usize];
        self.idle.remove(&page.released);
        page.holders += 1;
    }

    /// Gives up a sequence's path.
    pub fn release(&mut self, path: &[PageId]) {
        for &id in path.iter().rev() {
            let page = &mut self.pages[id as usize];
            page.holders -= 1;
            if page.holders == 0 {
                (page.released, self.releases) = (self.releases, self.releases + 1);
                self.idle.insert(page.released, id);
            }
        }
    }

    /// Empties the longest unused page, and holds it as the next of a path.
    pub fn extend(&mut self, path: &mut Vec<PageId>) -> Option<PageId> {
        let ((_, id), parent) = (self.idle.pop_first()?, path.last().copied());
        let released = self.pages[id as usize].released;
        let old = std::mem::replace(
            &mut self.pages[id as usize],
            Page { parent, holders: 1, released, ..Page::default() },
        );
        debug_assert!(old.children.is_empty());
        self.children(old.parent).retain(|&child| child != id);
        self.children(parent).push(id);
        path.push(id);
        Some(id)
    }

    /// Notes that the coming pass computes `tokens`, which follow the path's first `position`.
    pub fn append(&mut self, path: &[PageId], position: usize, tokens: &[u32]) {
        for (position, &token) in (position..).zip(tokens) {
            let page = &mut self.pages[path[position / PAGE_TOKENS] as usize];
            if page.written.0 != self.pass {
                page.written = (self.pass, page.tokens.len());
            }
            page.tokens.push(token);
        }
    }

    fn children(&mut self, parent: Option<PageId>) -> &mut Vec<PageId> {
        match parent {
            Some(parent) => &mut self.pages[parent as usize].children,
            None => &mut self.roots,
        }
    }
}
