//! Traffic generators and the load driver.
