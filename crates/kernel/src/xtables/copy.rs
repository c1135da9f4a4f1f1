//! A table as the kernel's own block of entries, for a twin. No rule is interpreted on the way.

use std::collections::{BTreeMap, BTreeSet};

use proxyshift_model::Family;
use serde::{Deserialize, Serialize};

use super::{
    blob::{self, Entry, Layout, Span},
    extensions::{self, Struct},
    read::{self, Raw},
};
use crate::{Error, Pruning, ruleset::TableId};

const MALFORMED: Error = Error::Malformed("an x_tables table");

#[derive(Serialize, Deserialize)]
pub(crate) struct Blob {
    id: TableId,
    family: Family,
    raw: Raw,
}

/// A table that is being written anew.
#[derive(Default)]
struct Rewriting {
    entries: Vec<u8>,
    count: u32,
    /// The new offset of each chain's first and last entry, by the old one.
    moved: BTreeMap<usize, usize>,
    /// Where each jump's verdict is, and its target's old offset.
    jumps: Vec<(usize, usize)>,
}

impl Blob {
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        self.raw.bytes_mut()
    }

    pub fn read(id: &TableId) -> Result<Blob, Error> {
        let family = id.family.ip().ok_or(MALFORMED)?;
        Ok(Blob { id: id.clone(), family, raw: read::read_raw(family, &id.name)? })
    }

    pub fn id(&self) -> &TableId {
        &self.id
    }

    /// Replaces the table of this name in the calling thread's namespace.
    pub fn install(&self) -> Result<(), Error> {
        read::replace(self.family, &self.id.name, &self.raw)
    }

    pub fn pruned(&self, pruning: &dyn Pruning) -> Result<Blob, Error> {
        let spans = self.spans()?;
        let target = |entry: &Entry<'_>| {
            spans.binary_search_by_key(&entry.jump()?, |span| span.first).ok().map(|index| &spans[index])
        };
        let is_optional = |span: &Span| pruning.is_optional(&self.id, &span.name);
        let follows =
            |from: &Span, to: &Span| !is_optional(to) || pruning.follows(&self.id, &from.name, &to.name);
        let (mut queue, mut kept) =
            (Vec::from_iter(spans.iter().filter(|span| !is_optional(span))), BTreeSet::new());
        while let Some(span) = queue.pop() {
            if kept.insert(span.first) {
                queue.extend(
                    self.entries(span).filter_map(|entry| target(&entry)).filter(|to| follows(span, to)),
                );
            }
        }
        let keeps_rule = |span: &Span, _, entry: &Entry<'_>| target(entry).is_none_or(|to| follows(span, to));
        self.rewritten(&spans, |span| kept.contains(&span.first), keeps_rule).ok_or(MALFORMED)
    }

    /// Each rule is named by its chain and its position.
    pub fn without(&self, rules: &[(&str, u64)]) -> Result<Blob, Error> {
        let keeps_rule = |span: &Span, position, _: &Entry<'_>| !rules.contains(&(&span.name, position));
        self.rewritten(&self.spans()?, |_| true, keeps_rule).ok_or(MALFORMED)
    }

    /// The rules, and without a position the policies, that have counted a packet since `earlier`.
    pub fn counted_since(&self, earlier: &Blob) -> Result<Vec<(String, Option<u64>)>, Error> {
        if self.raw.entries() == earlier.raw.entries() {
            return Ok(Vec::new());
        }
        let packets = |blob: &Blob, offset| Struct(blob.raw.entries()).u64(offset + self.layout().counters);
        let mut counted = Vec::new();
        for span in self.spans()? {
            for (entry, position) in self.entries(&span).zip(1..) {
                let is_last = Some(entry.offset) == span.last;
                if packets(self, entry.offset) != packets(earlier, entry.offset)
                    && (!is_last || span.hook.is_some())
                {
                    counted.push((span.name.clone(), (!is_last).then_some(position)));
                }
            }
        }
        Ok(counted)
    }

    fn layout(&self) -> Layout {
        blob::layout(self.family)
    }

    fn spans(&self) -> Result<Vec<Span>, Error> {
        blob::spans(&self.layout(), self.raw.starts(), self.raw.entries()).ok_or(MALFORMED)
    }

    fn entry(&self, offset: usize) -> Option<Entry<'_>> {
        blob::entry(&self.layout(), self.raw.entries(), offset)
    }

    /// A chain's rules, and then its policy or its return.
    fn entries(&self, span: &Span) -> impl Iterator<Item = Entry<'_>> {
        std::iter::successors(self.entry(span.first), |entry| self.entry(entry.offset + entry.bytes.len()))
            .take(span.rules + 1)
    }

    fn rewritten(
        &self,
        spans: &[Span],
        keeps_chain: impl Fn(&Span) -> bool,
        keeps_rule: impl Fn(&Span, u64, &Entry<'_>) -> bool,
    ) -> Option<Blob> {
        let (layout, mut new, mut head) = (self.layout(), Rewriting::default(), 0);
        let mut policies = BTreeMap::new();
        for span in spans {
            let last = self.entry(span.last?)?;
            if keeps_chain(span) {
                if span.hook.is_none() {
                    new.push(&layout, &self.entry(head)?)?;
                }
                new.moved.insert(span.first, new.entries.len());
                for (entry, position) in self.entries(span).take(span.rules).zip(1..) {
                    if keeps_rule(span, position, &entry) {
                        new.push(&layout, &entry)?;
                    }
                }
                policies.insert(last.offset, new.entries.len());
                new.push(&layout, &last)?;
            }
            head = last.offset + last.bytes.len();
        }
        new.push(&layout, &self.entry(head)?)?;
        for &(verdict, target) in &new.jumps {
            *new.entries.get_mut(verdict..)?.first_chunk_mut()? =
                (*new.moved.get(&target)? as u32).to_ne_bytes();
        }
        let raw = self.raw.with_entries(&new.entries, new.count, [&new.moved, &policies]);
        Some(Blob { id: self.id.clone(), family: self.family, raw })
    }
}

impl Rewriting {
    /// A rule that light traffic never matches is left out, and so is a test that it always passes.
    fn push(&mut self, layout: &Layout, entry: &Entry<'_>) -> Option<()> {
        let mut bytes = entry.bytes.get(..layout.counters + 16)?.to_vec();
        let mut rest = entry.matches;
        while !rest.is_empty() {
            let (found, after) = blob::extension(rest)?;
            match extensions::under_light_load(found.name, found.revision, found.data) {
                Some(false) => return Some(()),
                Some(true) => {}
                None => bytes.extend(&rest[..rest.len() - after.len()]),
            }
            rest = after;
        }
        let target = bytes.len();
        bytes.extend(entry.bytes.get(layout.counters + 16 + entry.matches.len()..)?);
        let offsets = [target as u16, bytes.len() as u16].map(u16::to_ne_bytes);
        *bytes.get_mut(layout.target_offset..)?.first_chunk_mut::<4>()? =
            offsets.as_flattened().try_into().ok()?;
        let (start, verdict) = (self.entries.len(), target + blob::EXTENSION_HEADER);
        if let Some(target) = entry.jump() {
            self.jumps.push((start + verdict, target));
        } else if entry.destination().is_some() {
            *bytes.get_mut(verdict..)?.first_chunk_mut()? = ((start + bytes.len()) as u32).to_ne_bytes();
        }
        self.entries.extend(bytes);
        self.count += 1;
        Some(())
    }
}

impl Entry<'_> {
    /// The offset at which a packet that matches goes on, if the target is of that kind.
    fn destination(&self) -> Option<usize> {
        let verdict = Struct(self.target.data).u32(0).filter(|_| self.target.name.is_empty())?;
        usize::try_from(verdict as i32).ok()
    }

    /// The same, unless that is simply the next entry.
    fn jump(&self) -> Option<usize> {
        self.destination().filter(|&offset| offset != self.offset + self.bytes.len())
    }
}
