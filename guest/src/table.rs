//! A map for ids that only grow. It is a fraction of the code of the standard maps, and so of the pages touched.

pub struct Table<T>(Vec<(u64, T)>);

impl<T> Table<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Adds an entry whose `id` is greater than all before it.
    pub fn push(&mut self, id: u64, value: T) {
        debug_assert!(self.0.last().is_none_or(|(last, _)| *last < id));
        self.0.push((id, value));
    }

    /// Adds an entry whose `id` it does not have.
    pub fn insert(&mut self, id: u64, value: T) {
        self.0.insert(self.0.partition_point(|(earlier, _)| *earlier < id), (id, value));
    }

    pub fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        self.position(id).map(|index| &mut self.0[index].1)
    }

    pub fn remove(&mut self, id: u64) -> Option<T> {
        self.position(id).map(|index| self.0.remove(index).1)
    }

    pub fn newest_first(&mut self) -> impl Iterator<Item = (u64, &mut T)> {
        self.0.iter_mut().rev().map(|(id, value)| (*id, value))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(&mut self.0).into_iter().map(|(_, value)| value)
    }

    fn position(&self, id: u64) -> Option<usize> {
        self.0.binary_search_by_key(&id, |(id, _)| *id).ok()
    }
}
