//! The header of a vsock packet (section 5.10.6 of the specification).

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HOST_CID: u64 = 2;
pub const GUEST_CID: u64 = 3;
pub const STREAM: u16 = 1;
pub const HEADER_LEN: usize = size_of::<Header>();

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// Flags of `SHUTDOWN`: what its sender will no longer do.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
pub struct Header {
    pub source_cid: U64,
    pub destination_cid: U64,
    pub source_port: U32,
    pub destination_port: U32,
    pub len: U32,
    pub socket_type: U16,
    pub operation: U16,
    pub flags: U32,
    /// How many bytes the sender can hold for this connection.
    pub buffer_size: U32,
    /// How many bytes the sender has passed on, modulo 2^32.
    pub forwarded: U32,
}

impl Header {
    pub fn to_guest(ports: Ports, operation: u16) -> Self {
        Self {
            source_cid: HOST_CID.into(),
            destination_cid: GUEST_CID.into(),
            source_port: ports.host.into(),
            destination_port: ports.guest.into(),
            socket_type: STREAM.into(),
            operation: operation.into(),
            ..Self::default()
        }
    }
}
