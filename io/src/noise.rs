//! Random numbers that stay the same on every machine and in every release, because containers hold them.

/// SplitMix64.
pub(crate) struct Noise(u64);

impl Noise {
    /// A stream for one place in one record.
    pub(crate) fn at(record: u32, offset: usize) -> Self {
        Self(Self(u64::from(record) << 32 ^ offset as u64).next())
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }

    /// 1 or −1.
    pub(crate) fn sign(&mut self) -> f32 {
        if self.next() >> 63 == 0 { 1.0 } else { -1.0 }
    }

    /// Nearly normal, with mean 0 and deviation 1: the sum of four uniform numbers.
    pub(crate) fn normal(&mut self) -> f32 {
        let bits = self.next();
        let sum: f32 = [0, 16, 32, 48].iter().map(|shift| f32::from((bits >> shift) as i16) + 0.5).sum();
        sum * (3f32.sqrt() / 65536.0)
    }

    /// Fills a multiple of eight bytes.
    pub(crate) fn fill(&mut self, bytes: &mut [u8]) {
        bytes.as_chunks_mut().0.iter_mut().for_each(|word| *word = self.next().to_le_bytes());
    }
}
