// A convolution's sums leave through the store steps.
#include "steps/epilogue.h"
