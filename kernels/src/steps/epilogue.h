// The element-wise store steps, through which a kernel's fp32 sums become its output.
//
// The kernel ends its parameters with EPILOGUE_PARAMETERS, and gets them as GIVEN_EPILOGUE. With no steps, only the
// rounding is left.
#include "element_wise.h"

#ifndef STORE_STEPS
#define STORE_STEPS NO_STEPS
#define STORE_FLAGS NO_STEP_FLAGS
#endif

using Epilogue = fused::ElementWise<STORE_STEPS>;
#define EPILOGUE_PARAMETERS STEP_EXPANDED(STEP_PARAMETERS, Epilogue, , STORE_FLAGS)
#define GIVEN_EPILOGUE STEP_EXPANDED(STEP_FIELDS, Epilogue, , STORE_FLAGS)
