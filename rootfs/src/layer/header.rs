//! The fields of a tar header.

use std::ops::Range;

use crate::{Error, Result};

pub const RECORD: usize = 512;
const CHECKSUM: Range<usize> = 148..156;

pub struct Header(pub [u8; RECORD]);

impl Header {
    pub fn new(bytes: [u8; RECORD]) -> Result<Self> {
        let mut summed = bytes;
        summed[CHECKSUM].fill(b' ');
        // Some old writers summed signed bytes.
        let unsigned: i64 = summed.iter().map(|&byte| i64::from(byte)).sum();
        let signed = || summed.iter().map(|&byte| i64::from(byte.cast_signed())).sum::<i64>();
        match number::<i64>(&bytes[CHECKSUM], "checksum") {
            Ok(stated) if stated == unsigned || stated == signed() => Ok(Self(bytes)),
            _ => Err(Error::malformed("a layer is damaged or no tar archive: a header has the wrong checksum")),
        }
    }

    pub fn type_flag(&self) -> u8 {
        self.0[156]
    }

    pub fn path(&self) -> Vec<u8> {
        let prefix = match (&self.0[257..263], &self.0[508..]) {
            // star keeps times in the end of the field, and GNU tar in all of it.
            (b"ustar\0", b"tar\0") => text(&self.0[345..476]),
            (b"ustar\0", _) => text(&self.0[345..500]),
            _ => b"",
        };
        let name = text(&self.0[..100]);
        if prefix.is_empty() { name.to_vec() } else { [prefix, b"/", name].concat() }
    }

    pub fn target(&self) -> &[u8] {
        text(&self.0[157..257])
    }

    pub fn permissions(&self) -> Result<u16> {
        number::<i64>(&self.0[100..108], "mode").map(|mode| u16::try_from(mode & 0o7777).expect("it has 12 bits"))
    }

    pub fn uid(&self) -> Result<u32> {
        number(&self.0[108..116], "owner")
    }

    pub fn gid(&self) -> Result<u32> {
        number(&self.0[116..124], "group")
    }

    pub fn size(&self) -> Result<u64> {
        number(&self.0[124..136], "size")
    }

    pub fn seconds(&self) -> Result<i64> {
        number(&self.0[136..148], "time")
    }

    pub fn device(&self) -> Result<(u32, u32)> {
        Ok((number(&self.0[329..337], "device")?, number(&self.0[337..345], "device")?))
    }
}

pub fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Octal digits, or after a set top bit a signed big-endian number. A blank field is zero.
pub fn number<T: TryFrom<i128>>(field: &[u8], what: &str) -> Result<T> {
    let value = if field[0] & 0x80 != 0 {
        let top = i128::from((field[0] << 1).cast_signed() >> 1);
        Some(field[1..].iter().fold(top, |value, &byte| value << 8 | i128::from(byte)))
    } else {
        let start = field.iter().position(|byte| !b" \0".contains(byte)).unwrap_or(field.len());
        let mut digits = text(&field[start..]).trim_ascii_end().iter();
        digits.try_fold(0, |value, &byte| Some(value << 3 | i128::from(char::from(byte).to_digit(8)?)))
    };
    value.and_then(|value| T::try_from(value).ok()).ok_or_else(|| bad_field(what))
}

pub fn bad_field(what: &str) -> Error {
    Error::malformed(format!("a tar header has an invalid {what}"))
}
