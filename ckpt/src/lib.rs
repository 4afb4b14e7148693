//! A parallel checkpoint store that loads into any layout
