/* What every lmngr and lmcoll call returns, and how to learn why it failed. */
#ifndef LMNGR_STATUS_H
#define LMNGR_STATUS_H

#define LMNGR_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/** Every failure is negative; later releases may add more. Outputs are written only on success. */
typedef enum lmngr_status {
    LMNGR_OK = 0,
    LMNGR_PENDING = 1,          /**< Started and not finished yet. */
    LMNGR_ERR_ARG = -1,         /**< An argument or an option's value is wrong. */
    LMNGR_ERR_STATE = -2,       /**< The call is not allowed in the object's present state. */
    LMNGR_ERR_EXHAUSTED = -3,   /**< There is no room now; there may be once something is given back. */
    LMNGR_ERR_LIMIT = -4,       /**< The request can never fit under a limit. */
    LMNGR_ERR_REGISTER = -5,    /**< A network context refused to register or deregister. */
    LMNGR_ERR_NOMEM = -6,       /**< The system has no memory or address space to give. */
    LMNGR_ERR_SYSTEM = -7,      /**< A system call, a device or a host's callback failed. */
    LMNGR_ERR_UNSUPPORTED = -8, /**< This build or this machine lacks what is needed. */
    LMNGR_ERR_NOT_FOUND = -9,   /**< Nothing has that name or address. */
    LMNGR_ERR_TIMEOUT = -10,    /**< The time allowed has passed. */
    LMNGR_ERR_PEER = -11,       /**< Another process died, failed or cannot be reached. */
    LMNGR_ERR_MISMATCH = -12,   /**< Ranks disagree on settings or arguments. */
    LMNGR_ERR_TRUNCATED = -13,  /**< More was sent than the receiver had room for. */
    LMNGR_ERR_ABORTED = -14     /**< The team was aborted on this rank. */
} lmngr_status;

/** This thread's last failure: cause, figures, remedy. Never NULL; the next failure overwrites it. */
LMNGR_API const char *lmngr_last_error(void);

/** The constant's name, such as "LMNGR_ERR_ARG". */
LMNGR_API const char *lmngr_status_name(lmngr_status status);

#ifdef __cplusplus
}
#endif
#endif
