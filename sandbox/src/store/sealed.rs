//! Small records that end with their own checksum, so that damage cannot pass for other values.

use std::io;

use minicbor::{Decode, Decoder, Encode};

/// CBOR, and then its CRC-32 in four little-endian bytes. Older readers stop where the CBOR ends.
pub fn encode(value: &impl Encode<()>) -> Vec<u8> {
    let mut bytes = minicbor::to_vec(value).expect("a Vec accepts every write");
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// The first release wrote no checksum, so a record may end with its CBOR.
pub fn decode<T: for<'a> Decode<'a, ()>>(bytes: &[u8]) -> io::Result<T> {
    let mut decoder = Decoder::new(bytes);
    let value = decoder.decode().ok();
    let (body, checksum) = bytes.split_at(decoder.position().min(bytes.len()));
    let is_whole = checksum.is_empty() || checksum == crc32fast::hash(body).to_le_bytes();
    value.filter(|_| is_whole).ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "it is damaged"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_is_noticed_and_a_record_without_a_checksum_opens() {
        let value = (vec!["PATH=/bin".to_owned()], 1000_u64);
        let sealed = encode(&value);
        for bit in 0..sealed.len() * 8 {
            let mut damaged = sealed.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(decode::<(Vec<String>, u64)>(&damaged).is_err(), "bit {bit}");
        }
        for bytes in [sealed, minicbor::to_vec(&value).unwrap()] {
            assert_eq!(decode::<(Vec<String>, u64)>(&bytes).unwrap(), value);
        }
    }
}
